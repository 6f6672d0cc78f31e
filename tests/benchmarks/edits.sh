#!/bin/bash
# The job of edits.py without mea. Usage: edits.sh LIST JOBS worktree|floor|docker [IMAGE], in the project, with $SCRATCH set.
set -eu

list=$1 jobs=$2 way=$3 image=${4-}
mapfile -t paths <"$list"

sandbox=(bwrap --unshare-all --die-with-parent --new-session --cap-drop ALL --clearenv --setenv PATH /usr/bin:/bin)
for folder in /usr /bin /lib /lib64; do
    if [ -L $folder ]; then
        sandbox+=(--symlink "$(readlink $folder)" $folder)
    elif [ -d $folder ]; then
        sandbox+=(--ro-bind $folder $folder)
    fi
done
sandbox+=(--proc /proc --dev /dev --tmpfs /tmp --chdir /project)

# Otherwise each commit and merge starts another git, to see whether it is time to collect garbage.
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=maintenance.auto GIT_CONFIG_VALUE_0=false

# git can trip over the metadata of another worktree that is half made or half removed.
twice() { "$@" || "$@"; }

worktree() {
    local path=${paths[$1]} tree=$SCRATCH/$1 commit
    twice git worktree add -q --detach "$tree"
    "${sandbox[@]}" --bind "$tree" /project sh -c "sed -i s/old/new/ $path"
    git -C "$tree" commit -q -m "Edit $path" -- "$path"
    "${sandbox[@]}" --ro-bind "$tree" /project sh -c "grep -q new $path"
    read -r commit <".git/worktrees/$1/HEAD"
    flock "$SCRATCH/merge.lock" git merge -q --no-edit "$commit"
    twice git worktree remove --force "$tree"
}

docker() {
    local path=${paths[$1]} tree=$SCRATCH/$1 commit
    local run=(command docker run --rm --network none --cap-drop ALL --user "$UID" --workdir /project)
    twice git worktree add -q --detach "$tree"
    "${run[@]}" -v "$tree:/project" "$image" sh -c "sed -i s/old/new/ $path"
    git -C "$tree" commit -q -m "Edit $path" -- "$path"
    "${run[@]}" -v "$tree:/project:ro" "$image" sh -c "grep -q new $path"
    read -r commit <".git/worktrees/$1/HEAD"
    flock "$SCRATCH/merge.lock" git merge -q --no-edit "$commit"
    twice git worktree remove --force "$tree"
}

floor() {
    "${sandbox[@]}" --bind . /project sh -c :
    "${sandbox[@]}" --ro-bind . /project sh -c :
}

# The edits are alike, so a fixed share for each worker is as good as a queue, and starts no shell for each edit.
workers=()
for ((worker = 0; worker < jobs; worker++)); do
    (for ((n = worker; n < ${#paths[@]}; n += jobs)); do "$way" $n; done) &
    workers+=($!)
done
status=0
for worker in "${workers[@]}"; do wait "$worker" || status=1; done
exit $status
