# A Ray cluster for mea, for KubeRay 1.6 or later. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mea
spec:
  rayVersion: "2.61.0" # That of the image.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      disable-usage-stats: "true"
      node-manager-port: "6380"
      object-store-memory: "268435456"
    template:
      spec:
        # The sandbox is made of user namespaces and mounts inside them. The default system call filter and AppArmor
        # profile forbid both. Mounting a new /proc takes `procMount: Unmasked`, which takes `hostUsers: false`.
        hostUsers: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1001
          fsGroup: 1001
        containers:
          - name: ray
            image: mea-ray
            securityContext: &sandbox
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              procMount: Unmasked
              seccompProfile: {type: Unconfined}
              appArmorProfile: {type: Unconfined}
            env: &settings
              - {name: MEA_HOME, value: /data/state}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_memory_monitor_refresh_ms, value: "0"}
              # A silent node is dead after 10 s.
              - {name: RAY_health_check_initial_delay_ms, value: "1000"}
              - {name: RAY_health_check_period_ms, value: "500"}
              - {name: RAY_health_check_timeout_ms, value: "2000"}
              - {name: RAY_health_check_failure_threshold, value: "4"}
            # KubeRay's own probes ask a web server that the image's plain Ray does not have.
            readinessProbe: &raylet
              tcpSocket: {port: 6380}
              initialDelaySeconds: 10
              failureThreshold: 12
            livenessProbe: *raylet
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts: &data
              - {name: data, mountPath: /data}
        volumes:
          - name: data
            persistentVolumeClaim: {claimName: mea-head}
  workerGroupSpecs:
    - groupName: workers
      replicas: 1
      minReplicas: 1
      maxReplicas: 20
      rayStartParams:
        node-manager-port: "6380"
        object-store-memory: "268435456"
      template:
        spec:
          hostUsers: false
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: ray
              image: mea-ray
              securityContext: *sandbox
              env: *settings
              readinessProbe: *raylet
              livenessProbe: *raylet
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts: *data
          volumes:
            - name: data
              emptyDir: {}
