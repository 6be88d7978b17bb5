# Serves a model on two GPUs of a KubeRay cluster. Put a Service in front of the head's port 8000. This is untested.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: omni}
spec:
  entrypoint: >-
    omni serve MODEL --host 0.0.0.0 --platform cuda --distributed-executor-backend ray --ray-address auto
    --data-parallel-size 2 --ray-placement-timeout 600
  rayClusterSpec:
    headGroupSpec:
      template:
        spec:
          containers:
            - name: head
              image: IMAGE  # yours, with omni-core[cuda,ray]
              envFrom: [{secretRef: {name: omni-api-key}}]  # sets OMNI_API_KEY
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        template:
          spec:
            containers:
              - {name: worker, image: IMAGE, resources: {limits: {nvidia.com/gpu: 1, cpu: 4}}}
