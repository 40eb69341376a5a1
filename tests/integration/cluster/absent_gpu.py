# SPDX-License-Identifier: Apache-2.0
"""A vLLM platform plugin, and a worker, for GPUs that Ray counts but nobody has."""

import os

from vllm.platforms.interface import Platform, PlatformEnum


def register():
    return "absent_gpu.AbsentGpu"


class AbsentGpu(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    ray_device_key = "GPU"
    device_control_env_var = "ABSENT_VISIBLE_DEVICES"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """There is no attention layer to ask."""


class Worker:
    """Joins the world group as vLLM's worker does, and loads no model."""

    def __init__(self, vllm_config, rank, distributed_init_method, **_):
        size = vllm_config.parallel_config.world_size
        self.rank, self.world = rank, (size, rank, distributed_init_method, rank)

    def init_device(self):
        from vllm.distributed import init_distributed_environment

        init_distributed_environment(*self.world, backend="gloo")

    def load_model(self):
        pass

    def next_kv_transfer_poll_time(self):
        pass

    def shutdown(self):
        pass

    def report(self):
        from vllm import envs

        return envs.VLLM_OVERLAY_DIGEST, envs.VLLM_OVERLAY_MOE_BACKEND, os.getpid()
