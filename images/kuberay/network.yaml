# Only the cluster's own pods may reach Ray's ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mea
spec:
  podSelector:
    matchLabels: {ray.io/cluster: mea}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: mea}
