apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [storage.yaml, network.yaml, cluster.yaml]
images:
  - name: mea-ray
    newName: registry.example.com/mea-ray # Where you pushed the image.
