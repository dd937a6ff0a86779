# A sweep on a KubeRay cluster of its own: kubectl apply -f rayjob.yaml
# It needs KubeRay 1.6 or later. Checked against the RayJob schema, but never run. Use your own image,
# with orchestrator and s3fs installed, and your own bucket: the pods go when the job ends.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator-sweep
spec:
  entrypoint: >-
    orchestrator workload=gpt workload.size=124m precision=bf16 world_size=1,8,16
    parallel=ddp,fsdp output=s3://my-bucket/gpt
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # that of the image
    # KubeRay makes a token and gives it to every pod. Without one, Ray 2.61 does not start.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: my-orchestrator-image
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-orchestrator-image
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory}
