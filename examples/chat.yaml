# Needs llama.cpp's llama-server, as from conda-forge, and any chat model as model.gguf.
# remuster run chat.yaml; python chat.py "Tell me about cats"
apiVersion: remuster.dev/v1alpha1
kind: ModelService
metadata: {name: chat}
spec:
  listen: 127.0.0.1:8080
  stages:
    - name: model
      replicas: 2
      protocol: openai
      command: [llama-server, -m, model.gguf, -c, "2048", -t, "1", --host, $(HOST), --port, $(PORT)]
