# SPDX-License-Identifier: Apache-2.0
"""Replay the model from CUDA graphs in steps that are no uniform decode.

vLLM captures such steps only up to a few hundred tokens, and in pieces, with attention
running eagerly between them. These graphs go on to the size at which the GPU is slower
than the host. Where the attention kernels can read a batch's shape on the GPU, one
graph holds the whole model.
"""
