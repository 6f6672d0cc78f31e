#!/bin/sh
# An instant stand-in for `claude -p`, in every role of mea and of lh-harness. Each call costs a shell and one grep.
# The task holds JOB-<files>-<seconds for each>, and -together if the files are independent.
if [ "$1" = --version ]; then
  echo "2.1.0 (Claude Code)"
  exit
fi

set -f
IFS='
'
role= round= job= file=
for mark in $(grep -oE 'You are (the|an) (Manager|Executor|Auditor)|Harness (manager agent|CLI executor|CLI auditor)|(management round: |"round": ")[0-9]+|JOB-[0-9a-z-]+|WRITE-[0-9]+'); do
  case $mark in
    You* | Harness*) role=${role:-$mark} ;;
    *round*) round=${mark##*[!0-9]} ;;
    JOB*) job=${job:-$mark} ;;
    WRITE*) file=${mark#WRITE-} ;;
  esac
done
IFS=-
set -- $job
files=$2 seconds=$3 together=$4
unset IFS

case $role in
  *[Ee]xecutor)
    [ "$seconds" = 0 ] || sleep "$seconds"
    echo "$file" >"out-$file"
    reply="Wrote out-$file."
    ;;
  *Manager)
    next=$round last=$round
    [ -z "$together" ] || next=$(((round - 1) * files + 1)) last=$files
    reply="{'action': 'done'}"
    if [ "$next" -le "$files" ]; then
      contracts=
      while [ "$next" -le "$last" ]; do
        contracts="${contracts:+$contracts, }{'id': 'c$next', 'goal': 'WRITE-$next', 'writes': ['out-$next'],"
        contracts="$contracts 'criteria': ['out-$next exists.'], 'serves': ['all']}"
        next=$((next + 1))
      done
      reply="{'action': 'execute', 'requirements': [{'id': 'all', 'text': 'All exist.'}], 'contracts': [$contracts]}"
    fi
    ;;
  *Auditor)
    ruling="'verdict': 'pass', 'evidence': 'It is there.'"
    reply="{'criteria': [{'number': 1, $ruling}, {'number': 2, $ruling}], 'integrity': 'clean', 'findings': ['It is there.']}"
    ;;
  *agent)
    route="Next: cli\\nTask: WRITE-$round"
    [ "$round" -le "$files" ] || route="Next: done"
    reply="Current task state: under way\\nTask contract: all exist\\nDependency assessment: none\\n$route"
    ;;
  *auditor) reply='Status: complete\nIntegrity: clean\nContract audit: aligned\nIt is there.' ;;
  *) reply="Done." ;;
esac

# The replies above have ' for a quotation mark inside a JSON string.
IFS="'" text=
for piece in $reply; do text="${text:+$text\\\"}$piece"; done
printf '{"type": "assistant", "message": {"role": "assistant", "content": [{"type": "text", "text": "%s"}]}}\n' "$text"
printf '{"type": "result", "subtype": "success", "is_error": false, "result": "%s"}\n' "$text"
