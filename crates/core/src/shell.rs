//! Finds out whether a shell command needs bash.
//!
//! bash takes 1.6 times as long as dash to run a short task, so a command that does not need bash goes to
//! `/bin/sh`. But dash misreads much of bash's syntax without an error: to it, `cmd &> log` starts `cmd` in
//! the background and makes an empty file.

#[cfg(test)]
mod tests;

/// Deeper nesting is left to bash, so that no command can exhaust a slot's stack.
const DEPTH_MAX: u32 = 64;

const BASH_COMMANDS: [&str; 14] = [
    "builtin",
    "caller",
    "compgen",
    "coproc",
    "declare",
    "dirs",
    "disown",
    "enable",
    "mapfile",
    "popd",
    "pushd",
    "readarray",
    "shopt",
    "typeset",
];
const BASH_VARIABLES: [&str; 13] = [
    "EPOCHREALTIME",
    "EPOCHSECONDS",
    "EUID",
    "FUNCNAME",
    "HOSTNAME",
    "HOSTTYPE",
    "LINENO",
    "MACHTYPE",
    "OSTYPE",
    "REPLY",
    "SECONDS",
    "SRANDOM",
    "UID",
];
/// Another command begins after each of these words.
const LEADING_WORDS: [&str; 10] =
    ["!", "{", "command", "do", "elif", "else", "if", "then", "until", "while"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dialect {
    #[default]
    Posix,
    /// The command may need bash, as when it sources a file, so bash is to run it if bash is installed.
    Unknown,
    /// The command uses syntax that bash and BusyBox's shell have, but dash does not.
    Extended,
    Bash,
}

#[derive(Debug, Default, PartialEq)]
pub struct Syntax<'a> {
    pub dialect: Dialect,
    /// The piece of the command that shows its dialect.
    pub evidence: &'a str,
    pub ends_in_background: bool,
}

/// Works out a command's dialect. `is_set` tells whether the command's environment has a variable.
pub fn analyse<'a>(command: &'a str, is_set: &dyn Fn(&str) -> bool) -> Syntax<'a> {
    let mut scanner =
        Scanner { whole: command, rest: command, depth: 0, is_set, found: Syntax::default() };
    let ends_in_background = scanner.commands(false);
    Syntax { ends_in_background, ..scanner.found }
}

/// The command that runs a job file's `line`. Which shells its image has is not known, so a line that
/// needs bash names it, and fails where there is none.
pub fn command(line: &str) -> Vec<String> {
    let Syntax { dialect, ends_in_background, .. } = analyse(line, &|_| false);
    let shell = if dialect >= Dialect::Extended { "bash" } else { "sh" };
    // The job would otherwise complete at once, which kills its work.
    let wait = if ends_in_background { "\nwait $!" } else { "" };
    vec![shell.into(), "-c".into(), format!("{line}{wait}")]
}

struct Scanner<'a, 'b> {
    whole: &'a str,
    rest: &'a str,
    depth: u32,
    is_set: &'b dyn Fn(&str) -> bool,
    found: Syntax<'a>,
}

/// Splits off the letters, digits and underscores with which `text` begins.
fn split_name(text: &str) -> (&str, &str) {
    let is_other = |c: char| !(c.is_ascii_alphanumeric() || c == '_');
    text.split_at(text.find(is_other).unwrap_or(text.len()))
}

/// bash expands the `~` of an argument that looks like an assignment, as in `make PREFIX=~/x`.
fn has_assigned_tilde(word: &str) -> bool {
    let (name, after) = split_name(word);
    let value = after.strip_prefix('=').or(after.strip_prefix("+=")).filter(|_| !name.is_empty());
    value.is_some_and(|value| value.starts_with('~') || value.contains(":~"))
}

fn unquoted(word: &str) -> &str {
    word.trim_matches(['\'', '"', '\\'])
}

impl<'a> Scanner<'a, '_> {
    fn note(&mut self, dialect: Dialect, evidence: &'a str) {
        if dialect > self.found.dialect {
            (self.found.dialect, self.found.evidence) = (dialect, evidence);
        }
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Option<char> {
        let mut chars = self.rest.chars();
        chars.next().inspect(|_| self.rest = chars.as_str())
    }

    /// Consumes the input through `end`, and returns what came before it. With `escapes`, a backslash escapes
    /// the next character.
    fn until(&mut self, end: char, escapes: bool) -> &'a str {
        let start = self.rest;
        while let Some(c) = self.next() {
            if c == end {
                return &start[..start.len() - self.rest.len() - 1];
            } else if c == '\\' && escapes {
                self.next();
            }
        }
        start
    }

    fn nested(&mut self, scan: impl FnOnce(&mut Self)) {
        if self.depth == DEPTH_MAX {
            self.note(Dialect::Unknown, "");
            self.rest = "";
            return;
        }
        self.depth += 1;
        scan(self);
        self.depth -= 1;
    }

    /// Scans a part of the command that the shell runs as commands of their own.
    fn within(&mut self, text: &'a str) {
        let after = std::mem::replace(&mut self.rest, text);
        self.nested(|own| {
            own.note_file_substitution();
            own.commands(false);
        });
        self.rest = after;
    }

    /// Checks for `$(<file)` at the start of a substitution. bash gives the file's text, and dash nothing.
    fn note_file_substitution(&mut self) {
        self.rest = self.rest.trim_start();
        let target = self.rest.strip_prefix("0<").or(self.rest.strip_prefix('<'));
        if target.is_some_and(|target| !target.starts_with(['<', '>', '&', '('])) {
            self.eat("0");
            self.redirection();
            if self.rest.trim_start().chars().next().is_none_or(|next| next == ')') {
                self.note(Dialect::Bash, "<");
            }
        }
    }

    /// Scans commands to the end, or to a `)` if they are `enclosed`. Returns whether the last token was `&`.
    fn commands(&mut self, enclosed: bool) -> bool {
        let (mut words, mut documents, mut in_background) = (Vec::new(), Vec::new(), false);
        loop {
            self.rest = self.rest.trim_start_matches([' ', '\t']);
            if self.eat("\\\n") {
                continue;
            } else if self.rest.starts_with('#') {
                self.rest = &self.rest[self.rest.find('\n').unwrap_or(self.rest.len())..];
            }
            self.note_operator();
            let Some(first) = self.rest.chars().next() else { break };
            in_background = first == '&' || (first == '\n' && in_background);
            match first {
                '<' | '>' => documents.extend(self.redirection()),
                '\n' | ';' | '&' | '|' | '(' | ')' => {
                    self.simple_command(&std::mem::take(&mut words));
                    if self.eat("&&") {
                        in_background = false;
                        continue;
                    }
                    self.next();
                    match first {
                        '(' => self.nested(|own| _ = own.commands(true)),
                        ')' if enclosed => return false,
                        '\n' => documents.drain(..).for_each(|end| self.here_document(end)),
                        _ => {}
                    }
                }
                _ => {
                    let word = self.word();
                    if !self.is_descriptor(word) {
                        words.push(word);
                    }
                }
            }
        }
        self.simple_command(&words);
        in_background
    }

    fn note_operator(&mut self) {
        use Dialect::{Bash, Extended};
        let operators = [
            ("&>", Extended),
            ("<(", Extended),
            (">(", Extended),
            ("<<<", Bash),
            ("|&", Bash),
            (";&", Bash),
        ];
        for (operator, dialect) in operators {
            if self.rest.starts_with(operator) {
                self.note(dialect, operator);
            }
        }
        if self.rest.starts_with("((") && self.rest.contains("))") {
            self.note(Bash, "((");
        }
    }

    /// Whether the word that has just ended names the descriptor of a redirection.
    fn is_descriptor(&mut self, word: &'a str) -> bool {
        let is_number = word.bytes().all(|byte| byte.is_ascii_digit());
        let is_variable = word.strip_prefix('{').is_some_and(|own| split_name(own).1 == "}");
        let is_descriptor = (is_number || is_variable) && self.rest.starts_with(['<', '>']);
        if is_descriptor && word.len() > 1 {
            self.note(if is_number { Dialect::Extended } else { Dialect::Bash }, word);
        }
        is_descriptor
    }

    /// Scans a redirection. Returns the delimiter if it starts a here-document.
    fn redirection(&mut self) -> Option<&'a str> {
        let operators = ["<<<", "<<-", "<<", "<&", "<>", "<", ">>", ">&", ">|", ">"];
        let operator = operators.into_iter().find(|operator| self.eat(operator))?;
        self.rest = self.rest.trim_start_matches([' ', '\t']);
        let target = self.word();
        let is_file = !target.starts_with(|c: char| c.is_ascii_digit() || c == '-');
        if operator == ">&" && is_file {
            self.note(
                if target.contains('$') { Dialect::Unknown } else { Dialect::Extended },
                ">&",
            );
        } else if ["/dev/tcp/", "/dev/udp/"].iter().any(|own| unquoted(target).starts_with(own)) {
            self.note(Dialect::Bash, target);
        }
        matches!(operator, "<<" | "<<-").then_some(target)
    }

    fn here_document(&mut self, delimiter: &str) {
        while !self.rest.is_empty() {
            let line = self.until('\n', false);
            if line.trim_start_matches('\t') == unquoted(delimiter) {
                return;
            } else if delimiter == unquoted(delimiter) {
                let after = std::mem::replace(&mut self.rest, line);
                self.expansions(None);
                self.rest = after;
            }
        }
    }

    fn word(&mut self) -> &'a str {
        let start = self.rest;
        // Whether a `{` is open, and whether it has had the `,` or `..` that makes bash expand it.
        let (mut in_braces, mut is_list, mut expands) = (false, false, false);
        while !self.rest.starts_with([' ', '\t', '\n', ';', '&', '|', '<', '>', '(', ')']) {
            match self.next() {
                None => break,
                Some('\\') => _ = self.next(),
                Some('\'') => _ = self.until('\'', false),
                Some('"') => self.nested(|own| own.expansions(Some('"'))),
                Some('`') => self.backquoted(),
                Some('$') if self.eat("'") => {
                    self.note(Dialect::Extended, "$'");
                    self.until('\'', true);
                }
                Some('$') if self.rest.starts_with('"') => self.note(Dialect::Bash, "$\""),
                Some('$') => self.nested(Self::expansion),
                Some('[') if self.rest.starts_with('^') => self.note(Dialect::Extended, "[^"),
                Some('{') => in_braces = true,
                Some(',') => is_list |= in_braces,
                Some('.') => is_list |= in_braces && self.rest.starts_with('.'),
                Some('}') => expands |= is_list,
                Some(_) => {}
            }
        }
        let word = &start[..start.len() - self.rest.len()];
        if expands || (word.ends_with('=') && self.rest.starts_with('(')) {
            self.note(Dialect::Bash, word);
        }
        word
    }

    fn backquoted(&mut self) {
        let text = self.until('`', true);
        self.within(text);
    }

    /// Scans text in which only expansions are special, up to and including its `end`.
    fn expansions(&mut self, end: Option<char>) {
        while let Some(c) = self.next().filter(|&c| Some(c) != end) {
            match c {
                '\\' => _ = self.next(),
                '`' => self.backquoted(),
                '$' => self.nested(Self::expansion),
                '"' if end == Some('}') => self.nested(|own| own.expansions(Some('"'))),
                _ => {}
            }
        }
    }

    /// Scans what follows a `$`.
    fn expansion(&mut self) {
        if self.eat("((") {
            self.arithmetic();
        } else if self.eat("(") {
            self.note_file_substitution();
            self.commands(true);
        } else if self.eat("[") {
            self.note(Dialect::Bash, "$[");
        } else if self.eat("{") {
            self.parameter();
        } else if !(self.eat("$") || self.eat("#")) {
            self.variable();
        }
    }

    fn variable(&mut self) -> &'a str {
        let name;
        (name, self.rest) = split_name(self.rest);
        let dialect = match name {
            "RANDOM" => Dialect::Extended,
            "PIPESTATUS" => Dialect::Bash,
            _ if BASH_VARIABLES.contains(&name) || name.starts_with("BASH") => Dialect::Unknown,
            _ => return name,
        };
        if !((self.is_set)(name) || self.whole.contains(&format!("{name}="))) {
            self.note(dialect, name);
        }
        name
    }

    /// Scans what follows a `${`.
    fn parameter(&mut self) {
        let start = self.rest;
        if !self.rest.starts_with("#}") {
            self.eat("#");
        }
        if self.variable().is_empty() {
            self.next();
        }
        let dialect = match self.rest.as_bytes() {
            [b'}' | b'-' | b'=' | b'?' | b'+' | b'#' | b'%', ..]
            | [b':', b'-' | b'=' | b'?' | b'+', ..] => Dialect::Posix,
            [b':' | b'/', ..] => Dialect::Extended,
            _ => Dialect::Bash,
        };
        self.expansions(Some('}'));
        self.note(dialect, start[..start.len() - self.rest.len()].trim_end_matches('}'));
    }

    /// Scans what follows a `$((`.
    fn arithmetic(&mut self) {
        let mut open = 2;
        while open > 0 && !self.rest.is_empty() {
            let operators = ["**", "++", "--", "#", ",", "["];
            if let Some(operator) = operators.into_iter().find(|operator| self.eat(operator)) {
                self.note(Dialect::Extended, operator);
            } else if self.variable().is_empty() {
                match self.next() {
                    Some('(') => open += 1,
                    Some(')') => open -= 1,
                    Some('$') => self.nested(Self::expansion),
                    Some('`') => self.backquoted(),
                    _ => {}
                }
            }
        }
    }

    fn simple_command(&mut self, mut words: &[&'a str]) {
        while let [first, rest @ ..] = words {
            let (name, after) = split_name(first);
            let is_element = after.starts_with('[') && after.contains("]=");
            if !name.is_empty() && (after.starts_with("+=") || is_element) {
                self.note(Dialect::Bash, first);
            } else if !(LEADING_WORDS.contains(first) || after.starts_with('=')) {
                if let Some(word) = rest.iter().find(|word| has_assigned_tilde(word)) {
                    self.note(Dialect::Unknown, word);
                }
                let dialect = self.builtin(unquoted(first), rest);
                return self.note(dialect, first);
            }
            words = rest;
        }
    }

    /// The dialect of a command, if the shell has one of this name built in.
    fn builtin(&mut self, name: &str, arguments: &[&'a str]) -> Dialect {
        use Dialect::{Bash, Extended, Posix, Unknown};
        let first = arguments.first().map_or("", |word| unquoted(word));
        let has = |test: &dyn Fn(&str) -> bool| arguments.iter().any(|word| test(unquoted(word)));
        let has_option_besides = |known: &str| {
            has(&|word| {
                word.strip_prefix('-').is_some_and(|own| own.chars().any(|c| !known.contains(c)))
            })
        };
        match name {
            "[[" | "function" | "let" | "source" => Extended,
            "[" | "test" if has(&|word| word == "==") => Extended,
            "[" | "test" if has(&|word| word == "-v") => Bash,
            "echo" if matches!(first, "-e" | "-E" | "-en" | "-ne" | "-nE" | "-En") => Extended,
            "printf" if first == "-v" || first.contains("%q") || first.contains("%(") => Bash,
            "printf" if ["\\x", "\\u", "\\e"].iter().any(|own| first.contains(own)) => Unknown,
            "read" if has_option_besides("r") => Extended,
            "set" if has_option_besides("-aCefnuvx") => Unknown,
            "ulimit" if has_option_besides("HSacdflmnstv") => Unknown,
            "exec" | "export" | "local" | "type" | "wait" if first.starts_with('-') => Unknown,
            // With any other option, this means the `time` program, which bash would mistake for its keyword.
            "time" if first == "-p" || !first.starts_with('-') => Unknown,
            "kill" if has(&|word| word.trim_start_matches('-').starts_with("SIG")) => Unknown,
            "trap" => {
                let handler = arguments.first().and_then(|word| word.get(1..word.len() - 1));
                self.within(handler.unwrap_or_default());
                let is_bashs = |word: &str| {
                    word.starts_with("SIG") || matches!(word, "ERR" | "DEBUG" | "RETURN")
                };
                if has(&is_bashs) { Unknown } else { Posix }
            }
            // The `)` of a pattern would be taken here for the end of what encloses it.
            "case" if self.depth > 0 => Unknown,
            "." | "eval" => Unknown,
            _ if BASH_COMMANDS.contains(&name) => Bash,
            // This is how bash exports a function, such as `module`.
            _ if (self.is_set)(&format!("BASH_FUNC_{name}%%")) => Unknown,
            _ => Posix,
        }
    }
}
