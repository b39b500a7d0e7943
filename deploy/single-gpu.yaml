# See docs/deployment.md#kubernetes, which makes the image and the secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aiogpu
spec:
  replicas: 1 # Kernels, data and results are in this pod's memory.
  strategy: {type: Recreate} # A new pod would wait for the old one's GPU.
  selector:
    matchLabels: {app.kubernetes.io/name: aiogpu}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aiogpu}
    spec:
      enableServiceLinks: false # The Service would set AIOGPU_PORT to a URL.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 20 # longer than AIOGPU_DRAIN_TIME
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: aiogpu
          image: registry.example/aiogpu:0.1.0
          env:
            - name: AIOGPU_TOKEN
              valueFrom:
                secretKeyRef: {name: aiogpu, key: token}
            # The defaults would outgrow the memory limit.
            - {name: AIOGPU_MAX_PENDING_BYTES, value: 2GiB}
            - {name: AIOGPU_MAX_DATA_BYTES, value: 4GiB}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # Nothing answers until the first worker is up, which may take AIOGPU_START_TIME.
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
            requests: {cpu: 4}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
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
  selector: {app.kubernetes.io/name: aiogpu}
  ports:
    - {name: http, port: 8000, targetPort: http}
