apiVersion: v2
name: remuster
description: Keeps distributed jobs running through faults, with an operator and a gang scheduler
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
