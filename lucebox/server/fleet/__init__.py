"""The daemon's models: which are loaded, who is using each, and which gives way to which."""

from lucebox.server.fleet.fleet import Fleet
from lucebox.server.fleet.holder import ModelHolder
from lucebox.server.fleet.lease import Lease
from lucebox.server.fleet.listing import Listing, listing_of, listings
from lucebox.server.fleet.startup import Startup

__all__ = ["Fleet", "Lease", "Listing", "ModelHolder", "Startup", "listing_of", "listings"]
