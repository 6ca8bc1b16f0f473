# Sourced by each scenario. It trains the GPT example, and compares with an undisturbed run.
set -eu
cd "$(dirname "$0")/../.."
. scripts/environment
use_environment
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
checkpoints=$work/checkpoints

# train FLAG...: run the example under `paft run`, and return its exit code.
train() {
    {
        paft run --run-dir "$work/run" "$@" examples/train_gpt.py --checkpoint-dir "$checkpoints" \
            2>&1 && echo 0 >"$work/code" || echo $? >"$work/code"
    } | tee -a "$work/output"
    return "$(cat "$work/code")"
}

# compare: fail unless the training ended with the weights of an undisturbed run.
compare() {
    expected=$(python examples/train_gpt.py | grep 'weight hash')
    if ! grep -qx "$expected" "$work/output"; then
        echo "The weights differ from those of an undisturbed run ($expected)." >&2
        exit 1
    fi
    echo "An undisturbed run ends with the same weights."
}
