#!/usr/bin/env bash
# Installs a wheel, an sdist and a git URL of the last commit, each with pip and with uv, into empty
# environments outside the checkout, and trains with each. The last one is built without CUDA.
# Usage: tools/check_installs.sh, after ./run setup. It needs about 5 GB for temporary files.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PATH=$PATH:$root/.tools/bin NO_GCE_CHECK=true TPU_SKIP_MDS_QUERY=1
python=$(realpath "$root/.venv/bin/python")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" source
uv build --quiet --python "$python" --out-dir dist source # the wheel is made from the sdist

check() {
  local installer=$1 source=$2 built=$3
  echo "== $installer install $source"
  "$python" -m venv environment
  local install=(environment/bin/pip install --quiet --no-compile)
  [ "$installer" = pip ] || install=(uv pip install --quiet --python environment)
  "${install[@]}" "$source"
  "${install[@]}" --no-deps praxis==1.4.0 paxml==1.4.0 lingvo==0.14.2
  environment/bin/te-praxis doctor --quick >doctor.txt
  grep -F "$built" doctor.txt
  environment/bin/te-praxis train --steps=3 --fdl.NUM_LAYERS=1 | grep "Finished at step 3"
  rm -rf environment runs
}

for installer in uv pip; do
  for source in dist/*.whl dist/*.tar.gz "git+file://$work/source"; do
    check $installer "$source" "), cuda, reference"
  done
done
TE_PRAXIS_CUDA=0 UV_CACHE_DIR=$work/cache check uv ./source "CPU-only"
echo "Every install trains."
