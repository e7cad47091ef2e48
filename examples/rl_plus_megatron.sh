#!/bin/sh
# rl_plus_fsdp.sh, with its model, template and data, on Megatron. The parallelism is set there, and the memory settings
# in common.sh.
. "$(dirname "$0")/common.sh"
uses_megatron || export OVERLAY="megatron${OVERLAY:+,$OVERLAY}"
exec "$(dirname "$0")/rl_plus_fsdp.sh" "$@"
