# Built from ../Containerfile, and pushed to your registry.
image: woq:0.1.0

# The recipe's text, as by --set-file recipe=smoke.yaml, and its lock's if it has one.
recipe: |
  model: openai-community/gpt2
  eval: {tasks: [fidelity], limit: 4}
  gates:
    - {metric: fidelity.kl, max: 0.3}
lock: ""

serve:
  # A file on the claim, which is mounted at /data. If this is set, the chart makes a Deployment and a Service.
  checkpoint: ""
  # Whether the recipe must pass before an install or an upgrade. One of its variants must have that `checkpoint`.
  gate: false
  replicas: 1
  port: 8000
  args: [] # more options of `woq serve`
  drainSeconds: 120 # for open requests, when a pod is stopped

# Each of these that is set goes to the server and into the recipe's `eval`, and keeps both to nodes that have what it
# needs. They go by the labels of node-feature-discovery.
compute: "" # auto, int8, bf16 or fp32. Only bf16 needs anything: it is slower on a CPU without it
isa: "" # as in `woq doctor`
device: "" # cpu, sycl or sycl:N. sycl takes an Intel GPU, and an image with woq's SYCL library
gpuResource: gpu.intel.com/i915

resources:
  requests: {cpu: "4", memory: 8Gi}
  limits: {cpu: "4", memory: 8Gi}
# A PersistentVolumeClaim for the reports, the cache and downloads. Without one, the log is all that is left.
# Replicas on several nodes need one that they can all mount.
claim: ""
# A Secret whose keys become variables, such as HF_TOKEN and WOQ_API_KEY.
secret: ""
nodeSelector: {}
tolerations: []
