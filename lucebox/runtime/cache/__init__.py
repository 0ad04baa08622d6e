"""Where sequences keep what they have computed, and how later ones find it again."""
