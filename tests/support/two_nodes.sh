#!/bin/sh
# two_nodes.sh PYTHON COMMAND...: runs COMMAND on a Ray cluster of two nodes, each with one stand-in GPU and a working
# folder of its own. Start it through private_ray, which keeps the nodes on loopback and ends them.
set -eu
python=$1
shift
port=$($python -c "import socket; s = socket.socket(); s.bind(('127.0.0.1', 0)); print(s.getsockname()[1])")
export RAY_AUTH_MODE=token
$python -m ray.scripts.scripts get-auth-token --generate >/dev/null  # into the private HOME
start() {
    mkdir -p "$1"
    (cd "$1" && shift && $python -m ray.scripts.scripts start --node-ip-address=127.0.0.1 --num-cpus=6 --num-gpus=1 \
        --object-store-memory=200000000 --disable-usage-stats "$@")
}
start first_node --head --port="$port" --include-dashboard=false
start second_node --address="127.0.0.1:$port"
RAY_ADDRESS="127.0.0.1:$port" exec "$@"
