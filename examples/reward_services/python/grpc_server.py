"""A gRPC reward service:  python grpc_server.py 127.0.0.1:7200"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from reward import variety

from quartet.v1 import reward_pb2, reward_pb2_grpc


class Scoring(reward_pb2_grpc.ScoringServiceServicer):
    def Score(self, request, context):
        response = reward_pb2.ScoreResponse()
        for sample in request.samples:
            details = variety(sample.prompt, sample.response, None)
            response.results.add(id=sample.id, reward=details.pop("reward"), details=details)
        return response


server = grpc.server(ThreadPoolExecutor(), options=[("grpc.max_receive_message_length", 256 << 20)])
reward_pb2_grpc.add_ScoringServiceServicer_to_server(Scoring(), server)
server.add_insecure_port(sys.argv[1])
server.start()
server.wait_for_termination()
