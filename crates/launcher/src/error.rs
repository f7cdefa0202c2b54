//! Errors as a cause and a remedy.

use std::fmt::Display;
use std::io::{self, Write};

use remuster_controller::server::api::Refusal;
use remuster_formats::Problem;
use remuster_store::{Home, StoreError};

pub type Result<T> = std::result::Result<T, Error>;

pub enum Error {
    /// Bad usage or input.
    Input {
        cause: String,
        hint: String,
    },
    /// A server has refused the request, or a file's contents are invalid.
    Refused(Box<Refusal>),
    Io(io::Error),
}

impl Error {
    pub fn input(cause: impl Display, hint: impl Display) -> Error {
        Error::Input { cause: cause.to_string(), hint: hint.to_string() }
    }

    pub fn home(home: &Home, error: impl Into<StoreError>) -> Error {
        let cause = |error| format!("cannot use the home {}: {error}", home.path().display());
        match error.into() {
            error @ StoreError::NameTaken(_) => {
                Error::input(error, "choose another --name, or leave it out")
            }
            error @ StoreError::Ambiguous(_) => Refusal::from(error).into(),
            error @ StoreError::Unshared => Error::input(
                cause(error),
                "wait for that to end, or set REMUSTER_HOME to another directory that all nodes share",
            ),
            error @ StoreError::TooNew(_) => Error::input(
                cause(error),
                "upgrade remuster, or set REMUSTER_HOME to another directory",
            ),
            error => {
                let usual =
                    "set REMUSTER_HOME to a directory that you can write to and that has room";
                let hint = error.remedy().unwrap_or(usual);
                Error::input(cause(error), hint)
            }
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Error::Input { .. } | Error::Refused(_) => 2,
            // A broken pipe only means that the reader, such as `head`, has had enough.
            Error::Io(error) => (error.kind() != io::ErrorKind::BrokenPipe).into(),
        }
    }

    /// Converts the error into the form in which a server sends it to a client.
    pub fn into_refusal(self) -> Refusal {
        match self {
            Error::Input { cause, hint } => Refusal::new(Refusal::BAD_INPUT, cause, hint),
            Error::Refused(refusal) => *refusal,
            Error::Io(error) => Refusal::unstored(&error.into()),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        Error::Io(error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Error {
        Error::Refused(Box::new(refusal))
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Error {
        Refusal::of_file(vec![problem]).into()
    }
}

impl From<remuster_slurm::Error> for Error {
    fn from(error: remuster_slurm::Error) -> Error {
        io::Error::other(error.text).into()
    }
}

pub fn home() -> Result<Home> {
    Home::locate().ok_or_else(|| {
        Error::input("cannot tell where to keep jobs", "set REMUSTER_HOME to a directory")
    })
}

/// Writes a message to standard error. Unlike `eprintln!`, this survives a closed terminal.
pub fn say(text: &str) {
    let _ = io::stderr()
        .write_all(format!("{}\n", remuster_core::model::record::printable(text)).as_bytes());
}
