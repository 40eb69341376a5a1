# SPDX-License-Identifier: Apache-2.0
"""One directory for each patch, named as the patch is with `_` for `-`.

Commands find these modules in it, each of which is optional:

- `check`: `findings()` yields the patch's rows of `vllm-overlay check`.
- `cli`: `add_commands(commands, benchmarks)` declares its commands and their options.
- `figures`: `TABLES`, `PLOTS` and `headline(rows)` turn saved rows into the docs.

`cli` and `figures` must not import torch or vLLM at module level. A directory with no
`check` belongs to no single patch.
"""
