# A KubeRay job whose cluster runs one recipe and is then removed. First create a PersistentVolumeClaim named
# woq-reports, and the recipe's ConfigMap:
#   kubectl create configmap woq-recipe --from-file=recipe.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: woq-sweep
spec:
  entrypoint: woq run /recipe/recipe.yaml --ray auto --out /reports
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"} # The head node only hands out work.
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: head
              image: woq:0.1.0
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: recipe, mountPath: /recipe}
                - {name: reports, mountPath: /reports}
          volumes:
            - name: recipe
              configMap: {name: woq-recipe}
            - name: reports
              persistentVolumeClaim: {claimName: woq-reports}
    workerGroupSpecs:
      - groupName: any
        replicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - &worker
                name: worker
                image: woq:0.1.0
                resources:
                  limits: {cpu: "8", memory: 16Gi}
      - groupName: bf16
        replicas: 1
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {feature.node.kubernetes.io/cpu-cpuid.AVX512BF16: "true"}
            containers:
              - *worker
