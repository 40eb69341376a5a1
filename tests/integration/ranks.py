# SPDX-License-Identifier: Apache-2.0
"""The variables that vLLM's `external_launcher` needs for ranks on this machine."""

import socket

import torch


def rank_variables(count):
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [shared | {"RANK": n, "LOCAL_RANK": n} for n in range(count)]
    if torch.cuda.device_count() < count:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        for own in ranks:
            own |= {"LOCAL_RANK": 0, "NCCL_HOSTID": own["RANK"], "NCCL_NET": "Socket"}
            own |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": 0}
            own |= {"VLLM_ALLREDUCE_USE_FLASHINFER": 0}
    return [{name: str(value) for name, value in own.items()} for own in ranks]
