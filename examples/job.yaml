# kubectl apply -f job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 10  # new pods after exit code 75, which perhaps land on another node
  podReplacementPolicy: Failed  # The old pod may still be saving.
  podFailurePolicy:
    rules:
      - action: FailJob  # A bug is not retried.
        onExitCodes: {containerName: train, operator: In, values: [70]}
      - action: Ignore  # A preemption or a drained node does not count against backoffLimit.
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # longer than a save takes
      containers:
        - name: train
          image: your-training-image
          workingDir: /data/run  # The checkpoints and the reports go there.
          command: [safe-accelerate, supervise, --, torchrun, --standalone, --nproc-per-node=gpu, /app/train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: your-claim}}
        - {name: shm, emptyDir: {medium: Memory}}
