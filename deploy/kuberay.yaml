# See docs/deployment.md#kubernetes, which makes the image and the secrets.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: aiogpu
spec:
  headGroupSpec:
    headService:
      spec:
        clusterIP: None
        publishNotReadyAddresses: true # The front is not ready until a worker has joined through this.
    rayStartParams:
      include-dashboard: "false"
      node-manager-port: "6380" # fixed, for the probes
      num-cpus: "0"
      num-gpus: "0" # No client's code may run beside the front's token.
    template:
      spec:
        shareProcessNamespace: true # A Ray driver finds its node by looking for the raylet's process.
        enableServiceLinks: false # The Service would set AIOGPU_PORT to a URL.
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 30 # longer than preStop
        containers:
          - name: ray # KubeRay runs `ray start` in the first container.
            image: &image registry.example/aiogpu:0.1.0-ray
            env: &ray-env
              - &ray-auth {name: RAY_AUTH_MODE, value: token}
              - &ray-token
                name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: aiogpu-ray, key: token}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: "disabled:"} # or Ray reports that it does not report
            ports:
              - {name: gcs, containerPort: 6379}
            # KubeRay's own probes ask an HTTP agent that only ray[default] has.
            startupProbe: &raylet-starts
              tcpSocket: {port: 6380}
              periodSeconds: 5
              failureThreshold: 60
            livenessProbe: &raylet-listens
              tcpSocket: {port: 6380}
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe: *raylet-listens
            lifecycle: &outlast-the-drain # Ray must stay up for AIOGPU_DRAIN_TIME after the front's SIGTERM.
              preStop:
                exec: {command: [sleep, "15"]}
            resources:
              requests: {cpu: 1}
              limits: {memory: 8Gi}
            securityContext: &restricted
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              seccompProfile: {type: RuntimeDefault}
            volumeMounts: &node-folders # The front needs the raylet's sockets and its object store.
              - {name: ray, mountPath: /tmp/ray}
              - {name: shm, mountPath: /dev/shm}
          - name: front
            image: *image
            env:
              - {name: AIOGPU_RAY, value: "127.0.0.1:6379"}
              - name: AIOGPU_TOKEN
                valueFrom:
                  secretKeyRef: {name: aiogpu, key: token}
              # The defaults would outgrow the memory limit.
              - {name: AIOGPU_MAX_PENDING_BYTES, value: 2GiB}
              - {name: AIOGPU_MAX_DATA_BYTES, value: 4GiB}
              - *ray-auth
              - *ray-token
            ports:
              - {name: http, containerPort: 8000}
            startupProbe: # A worker may take AIOGPU_START_TIME to start.
              httpGet: {path: /healthz, port: http}
              periodSeconds: 5
              failureThreshold: 66
            livenessProbe: # patient, since a restart loses all that clients have stored
              httpGet: {path: /healthz, port: http}
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /readyz, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
            resources:
              requests: {cpu: 2}
              limits: {memory: 12Gi}
            securityContext: *restricted
            volumeMounts: *node-folders
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams:
        node-manager-port: "6380"
      template:
        spec:
          shareProcessNamespace: true # KubeRay's command bypasses tini, so the pod's first process must reap orphans.
          enableServiceLinks: false
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 30
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: *image
              env: *ray-env
              startupProbe: *raylet-starts
              livenessProbe: *raylet-listens
              readinessProbe: *raylet-listens
              lifecycle: *outlast-the-drain
              resources:
                requests: {cpu: 4}
                limits: {memory: 16Gi, nvidia.com/gpu: 1}
              securityContext: *restricted
              volumeMounts:
                - {name: cache, mountPath: /var/cache/aiogpu}
          volumes:
            - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: aiogpu
spec:
  selector: {ray.io/cluster: aiogpu, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Ray runs whatever code it is sent, and picks most of its ports at random.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: aiogpu
spec:
  podSelector:
    matchLabels: {ray.io/cluster: aiogpu}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: aiogpu}
    - ports:
        - {port: 8000}
