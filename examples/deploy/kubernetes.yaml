# First: kubectl create secret generic omni --from-literal=OMNI_API_KEY=YOUR_KEY
apiVersion: apps/v1
kind: Deployment
metadata: {name: omni}
spec:
  replicas: 2
  selector: {matchLabels: {app: omni}}
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}  # so that an update needs no spare GPU
  progressDeadlineSeconds: 1800  # for the download and the loading
  template:
    metadata: {labels: {app: omni}}
    spec:
      enableServiceLinks: false  # the Service below would set OMNI_PORT, which is one of the server's settings
      terminationGracePeriodSeconds: 60  # more than --shutdown-delay and --shutdown-timeout together
      containers:
        - name: omni
          image: omni-core  # built from the Containerfile, and pushed to your registry
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --shutdown-delay, "10"]
          envFrom: [{secretRef: {name: omni}}]
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 30}
          # A lost worker is started again, and /health may be a 503 until it has loaded.
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 20}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts:
            - {name: home, mountPath: /home/omni}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: home, emptyDir: {}}  # downloads and video jobs; a persistent volume keeps them
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata: {name: omni}
spec:
  selector: {app: omni}
  ports: [{name: http, port: 8000, targetPort: http}]
