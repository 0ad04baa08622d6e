# Three replicas with a GPU each, and both routers: remove the one that you do not want.
# docs/scaling.md explains it. Usage: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kubernetes/replicas.yaml
  - kubernetes/haproxy.yaml
  - kubernetes/smg.yaml

# No image is published, so name the ones that you have pushed.
images:
  - { name: lucebox, newName: registry.example/lucebox }
  - { name: smg, newName: registry.example/smg }

configMapGenerator:
  - name: lucebox
    envs: [replica.env]
    literals: [LUCEBOX_MODEL=HuggingFaceTB/SmolLM3-3B]
  - name: lucebox-haproxy
    files: [haproxy.cfg]
