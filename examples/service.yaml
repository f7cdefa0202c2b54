# pip install torch transformers; remuster run service.yaml
# curl localhost:8080 -d '{"query": "a pet", "documents": ["tax law", "a small dog", "the sea"]}'
apiVersion: remuster.dev/v1alpha1
kind: ModelService
metadata: {name: search}
spec:
  listen: 127.0.0.1:8080
  stages:
    - {name: embed, replicas: 2, command: [python, search.py, embed]}
    - {name: rank, replicas: 2, command: [python, search.py, rank]}
