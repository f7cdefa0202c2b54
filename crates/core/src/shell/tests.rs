use super::Dialect::{Bash, Extended, Posix, Unknown};
use super::*;

const POSIX: &[&str] = &[
    "true",
    "A=~/a b --c=~/c 'D=~/d' ~/e $(<in sort) $(cat <in)",
    "A=1 python run.py --lr=1e-3 in/*.txt 2>&1 >>log <in | gzip > é.gz && echo ok || exit 3",
    r#"awk '{print $1,$2} &> [[ $RANDOM' "a {b,c} &> $'x' (( ))" \{a,b\} \&\> # {a,b} &>"#,
    "find . -exec rm {} + ; { a; b; } > out; (a; (b)) & wait $!",
    r#"echo "${A:-x,y}" ${A} ${#A} ${#} ${A%.*} ${A##*/} "${A-\$(A)}" $$ $# $((A * (2 + $#)))"#,
    "echo source declare let == -e; [ a = b ]; printf '%s\\n' a; set -eux; read -r line",
    "trap 'exit 0' INT TERM; time -v make; case $a in b) c;; esac",
    "SECONDS=5; sleep $SECONDS; echo $UID",
    "python - <<'END'\nprint({1,2}, '$RANDOM') # it's\nEND\necho done",
];

const OTHERS: &[(&str, Dialect, &str)] = &[
    ("a &> log", Extended, "&>"),
    ("a 2>err &>>log", Extended, "&>"),
    ("a >& log", Extended, ">&"),
    ("a |& b", Bash, "|&"),
    ("x=$(<file); a", Bash, "<"),
    ("a \"$( < \"$b\" )\"", Bash, "<"),
    ("x=`<file`; a", Bash, "<"),
    ("make PREFIX=~/x", Unknown, "PREFIX=~/x"),
    ("env P=a:~/x b", Unknown, "P=a:~/x"),
    ("a <<< b", Bash, "<<<"),
    ("diff <(a) b", Extended, "<("),
    ("a > >(tee b)", Extended, ">("),
    ("a 10>b", Extended, "10"),
    ("a {fd}>b", Bash, "{fd}"),
    ("a > /dev/tcp/b/1", Bash, "/dev/tcp/b/1"),
    ("cp a{,.bak}", Bash, "a{,.bak}"),
    ("for n in {1..3}; do a; done", Bash, "{1..3}"),
    ("ls [^a]*", Extended, "[^"),
    ("cut -d$'\\t'", Extended, "$'"),
    ("echo \"$(a &> b)\"", Extended, "&>"),
    ("echo `a &> b`", Extended, "&>"),
    ("echo \"${A/a/b}\" | c", Extended, "A/a/b"),
    ("echo ${A:1:2}", Extended, "A:1:2"),
    ("echo ${A^^}", Bash, "A^^"),
    ("echo ${!A}", Bash, "!A"),
    ("echo ${A:-$RANDOM}", Extended, "RANDOM"),
    ("echo $((RANDOM % 3))", Extended, "RANDOM"),
    ("echo $((2 ** 3))", Extended, "**"),
    ("echo $[1]", Bash, "$["),
    ("echo $HOSTNAME", Unknown, "HOSTNAME"),
    ("((a > 1)) || b", Bash, "(("),
    ("A=(1 2)", Bash, "A="),
    ("A=1 B+=2; c", Bash, "B+=2"),
    ("A[0]=1", Bash, "A[0]=1"),
    ("if ! [[ -e a ]]; then b; fi", Extended, "[["),
    ("[ a == b ] || c", Extended, "["),
    ("2>/dev/null source a; b", Extended, "source"),
    ("a && pushd b; c", Bash, "pushd"),
    ("echo -e a", Extended, "echo"),
    ("printf %q a", Bash, "printf"),
    ("while read -a b; do c; done", Extended, "read"),
    ("set -euo pipefail; a | b", Unknown, "set"),
    ("trap 'a &> b' EXIT", Extended, "&>"),
    ("time a", Unknown, "time"),
    (". ./a; b", Unknown, "."),
    ("module load a; b", Unknown, "module"),
    ("cat <<END\nit's $RANDOM\nEND", Extended, "RANDOM"),
    ("cat <<'END'\nit's\nEND\na &> b", Extended, "&>"),
];

fn is_set(name: &str) -> bool {
    matches!(name, "UID" | "BASH_FUNC_module%%")
}

#[test]
fn only_what_is_bashs_own_and_not_quoted_asks_for_bash() {
    let posix = POSIX.iter().map(|command| (*command, Posix, ""));
    for (command, dialect, evidence) in posix.chain(OTHERS.iter().copied()) {
        let found = analyse(command, &is_set);
        assert_eq!((found.dialect, found.evidence), (dialect, evidence), "{command}");
    }
}

#[test]
fn only_a_last_ampersand_leaves_the_result_to_the_background() {
    for command in ["a &", "a & b > c &  ", "a & # why\n\n# more", "(a; b) &"] {
        assert!(analyse(command, &is_set).ends_in_background, "{command}");
    }
    for command in ["a & b", "a &&", "a \\&", "a '&'", "a # &", "(a &)", "a &> b", "a 2>&1"] {
        assert!(!analyse(command, &is_set).ends_in_background, "{command}");
    }
}

#[test]
fn fuzz_any_text_is_scanned_to_its_end() {
    let samples: Vec<&str> = OTHERS.iter().map(|own| own.0).chain(POSIX.iter().copied()).collect();
    remuster_fuzz::text(10_000, &samples, |command| {
        assert!(command.contains(analyse(command, &is_set).evidence));
    });
    for opening in ["$(", "\"${", "$((", "( ", "$(<"] {
        assert!(analyse(&opening.repeat(30_000), &is_set).dialect >= Unknown);
    }
}
