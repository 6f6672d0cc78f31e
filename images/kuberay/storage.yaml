# The project and the ledger outlive the head's pod, so that `mea resume` can go on in the next.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mea-head
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
