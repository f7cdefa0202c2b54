//! A file of shell commands, one on each line.

use std::path::Path;

use remuster_core::model::batch::{COMMAND_BYTES_MAX, TASKS_MAX};

use crate::{Problem, input};

/// This is enough for ten million short lines, or a million long ones.
pub const BYTES_MAX: usize = 256 << 20;

pub struct Commands(String);

impl Commands {
    /// Reads a file, or standard input for `-`.
    pub fn read(path: &Path) -> Result<Commands, Problem> {
        Commands::parse(&input::file_name(path), input::read_up_to(path, BYTES_MAX)?)
    }

    fn parse(file: &str, bytes: Vec<u8>) -> Result<Commands, Problem> {
        let commands = Commands(input::text(file, &bytes)?);
        if let Some((line, (cause, hint))) =
            commands.lines().find_map(|(line, text)| Some((line, objection(text)?)))
        {
            return Err(Problem { line: Some(line), ..Problem::of_file(file, cause, hint) });
        } else if commands.lines().nth(TASKS_MAX as usize).is_some() {
            let cause = format!("it has more than {TASKS_MAX} commands");
            return Err(Problem::of_file(file, cause, "split it into several jobs"));
        }
        Ok(commands)
    }

    /// Each command, with the number of its line.
    fn lines(&self) -> impl Iterator<Item = (u64, &str)> {
        let lines = (1..).zip(self.0.lines().map(trimmed));
        lines.filter(|(_, text)| !(text.is_empty() || text.starts_with('#')))
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.lines().map(|(_, text)| text)
    }
}

fn objection(line: &str) -> Option<(&'static str, &'static str)> {
    let backslashes = line.len() - line.trim_end_matches('\\').len();
    let key = line.trim_start_matches(['{', ' ', '"']).strip_prefix("apiVersion");
    if line.len() > COMMAND_BYTES_MAX {
        Some((
            "this command is longer than the 128 KiB that Linux takes",
            "put it in a script, and run that",
        ))
    } else if backslashes % 2 == 1 {
        Some((
            "this line ends in a backslash, but each line is a task of its own",
            "join it with the next",
        ))
    } else if key.is_some_and(|rest| rest.trim_start_matches('"').starts_with(':')) {
        Some((
            "this is a job file, and no list of commands",
            "give it in a file whose name ends in .yaml",
        ))
    } else {
        None
    }
}

/// Trims a line's blanks, but keeps trailing ones if a backslash makes the first part of a word.
fn trimmed(line: &str) -> &str {
    let line = line.trim_start().trim_end_matches('\r');
    Some(line.trim_end_matches([' ', '\t'])).filter(|bare| !bare.ends_with('\\')).unwrap_or(line)
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let clean = "echo é\necho é\ntouch a\\ \n";
    let utf16 = "\u{feff}".chars().chain(clean.chars()).collect::<String>();
    let variants = [
        clean.into(),
        "\u{feff}#!/bin/sh\r\n\r\n  echo é \t\r\n  # no\r\n\u{feff}echo é\r\ntouch a\\ ".into(),
        clean.replace('\n', "\r").into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for bytes in variants {
        let commands = Commands::parse("", bytes).unwrap();
        assert_eq!(commands.iter().collect::<Vec<_>>(), clean.lines().collect::<Vec<_>>());
    }
    for bad in [
        b"true\necho \xe9".to_vec(),
        b"true\n\0".into(),
        b"true\necho \\\r\nx".into(),
        b"kind: Job\napiVersion: v1".into(),
        [&b"true\n"[..], &[b'x'; 1 << 17]].concat(),
    ] {
        assert_eq!(Commands::parse("", bad).err().unwrap().line, Some(2));
    }
}
