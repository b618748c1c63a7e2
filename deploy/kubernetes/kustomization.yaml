# docs/kubernetes.md says what to set, and how to make the Secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mcp-gateway
resources: [gateway.yaml, redis.yaml, network.yaml]
images:
  - {name: mcp-gateway, newName: registry.example.com/mcp-gateway, newTag: "1"}
configMapGenerator:
  - name: config
    files: [gateway.yaml=config.yaml]
  - name: policies
    files: [policies/sample.yaml]
# The gateway reloads these by itself, so a change need not replace the pods.
generatorOptions: {disableNameSuffixHash: true}
