apiVersion: v2
name: quartet
description: RLHF as four gRPC services
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
