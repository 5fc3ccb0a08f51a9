# Build this image from ../Containerfile, and push it to your registry.
image: woq:0.1.0

# The text of the recipe, and of its lock file if it has one. Set them with, for example, --set-file recipe=smoke.yaml.
recipe: |
  model: openai-community/gpt2
  eval: {tasks: [fidelity], limit: 4}
  gates:
    - {metric: fidelity.kl, max: 0.3}
lock: ""

serve:
  # The file to serve, on the volume `claim`, which is mounted at /data. Setting it makes a Deployment and a Service.
  checkpoint: ""
  # Whether the recipe must pass before an install or an upgrade. A variant must name the served `checkpoint`.
  gate: false
  replicas: 1
  port: 8000
  args: [] # more options of `woq serve`
  drainSeconds: 120 # how long open requests may take to finish when a pod is stopped

# If `compute`, `isa` or `device` is set, it is passed to the server and to the recipe's `eval`. It also restricts the
# pods to nodes with the necessary hardware, by the labels of node-feature-discovery.
compute: "" # auto, int8, bf16 or fp32. Only bf16 restricts the nodes, since it is slower without bf16 instructions
isa: "" # an instruction set, as `woq doctor` names it
device: "" # cpu, sycl or sycl:N. sycl needs an Intel GPU, and an image with woq's SYCL library
gpuResource: gpu.intel.com/i915

resources:
  requests: {cpu: "4", memory: 8Gi}
  limits: {cpu: "4", memory: 8Gi}
# A PersistentVolumeClaim for the reports, the cache and downloads. Without a claim, only the Job's log is kept.
# Replicas on several nodes need a claim that they can all mount.
claim: ""
# A Secret whose keys become environment variables, such as HF_TOKEN and WOQ_API_KEY.
secret: ""
nodeSelector: {}
tolerations: []
