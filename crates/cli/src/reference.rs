//! Shell completions and the reference page, which are generated from the definitions of the commands.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Arg, Command};

use remuster_launcher::Result;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Shell {
    Bash,
    Fish,
    Zsh,
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|own| !own.is_hide_set() && own.get_name() != "help")
}

pub fn completions(shell: Shell, root: &Command) -> Result<ExitCode> {
    let shell = match shell {
        Shell::Bash => clap_complete::Shell::Bash,
        Shell::Fish => clap_complete::Shell::Fish,
        Shell::Zsh => clap_complete::Shell::Zsh,
    };
    // The generators would offer the hidden commands too, and panic on a closed pipe.
    let public = Command::new("remuster").version(env!("CARGO_PKG_VERSION"));
    let (mut public, mut script) = (public.subcommands(subcommands(root).cloned()), Vec::new());
    clap_complete::generate(shell, &mut public, "remuster", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn manual(root: &Command) -> Result<ExitCode> {
    let mut root = root.clone();
    root.build();
    let mut lines = vec![
        "# Commands\n".to_owned(),
        "This page is what `remuster reference` prints, and has what each `--help` has.".into(),
        "Data goes to standard output, and messages to standard error. The exit code is 0 for"
            .into(),
        "success, 1 for a job or a check that failed, 2 for bad input, and 128+n after signal n.\n"
            .into(),
        "Every command takes `-v`, which [logs what remuster decides](../guides/troubleshooting.md#see-why-remuster-decided-as-it-did).\n".into(),
        "| Command | Does |\n|---|---|".into(),
    ];
    lines.extend(subcommands(&root).map(|own| {
        format!("| [`{0}`](#remuster-{0}) | {1} |", own.get_name(), cell(own.get_about()))
    }));
    subcommands(&root).for_each(|own| section(own, 2, &mut lines));
    writeln!(io::stdout(), "{}", lines.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn cell(text: Option<impl ToString>) -> String {
    let text = text.map(|text| text.to_string()).unwrap_or_default();
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', r"\|")
}

fn section(command: &Command, depth: usize, lines: &mut Vec<String>) {
    let usage = command.clone().render_usage().to_string();
    let usage: Vec<&str> = usage.trim_start_matches("Usage:").lines().map(str::trim).collect();
    let (hashes, name) = ("#".repeat(depth), command.get_bin_name().unwrap_or_default());
    let about = cell(command.get_about());
    lines.push(format!("\n{hashes} {name}\n\n{about}.\n\n```text\n{}\n```", usage.join("\n")));
    let is_shown = |arg: &&Arg| {
        let is_everywhere = ["help", "verbose"].contains(&arg.get_id().as_str());
        !(arg.is_hide_set() || is_everywhere || (arg.is_global_set() && depth > 2))
    };
    let mut heading = None;
    for arg in command.get_arguments().filter(is_shown) {
        if heading.replace(arg.get_help_heading()) != Some(arg.get_help_heading()) {
            let title = arg.get_help_heading().unwrap_or("Argument");
            lines.push(format!("\n| {title} | Meaning |\n|---|---|"));
        }
        let short = arg.get_short().map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
        lines.push(format!("| {short}`{}` | {} |", cell(Some(arg)), meaning(arg)));
    }
    subcommands(command).for_each(|own| section(own, depth + 1, lines));
}

fn meaning(arg: &Arg) -> String {
    let takes_value = arg.get_action().takes_values();
    let defaults =
        arg.get_default_values().iter().map(|value| value.to_string_lossy().into_owned());
    let values = arg.get_possible_values().into_iter().map(|value| value.get_name().to_owned());
    let notes: [(&str, Vec<String>); 3] = [
        ("one of", values.filter(|_| takes_value).collect()),
        ("default", defaults.filter(|_| takes_value).collect()),
        (
            "env",
            arg.get_env().map(|name| name.to_string_lossy().into_owned()).into_iter().collect(),
        ),
    ];
    let notes = notes.into_iter().filter(|(_, words)| !words.is_empty());
    let notes: String =
        notes.map(|(label, words)| format!(" [{label}: {}]", words.join(", "))).collect();
    cell(Some(cell(arg.get_help()).replace(r"\|", "|") + &notes))
}
