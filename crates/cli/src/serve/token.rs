//! `remuster token`

use std::process::{Command, ExitCode};

use remuster_controller::server::http::token_hash;
use remuster_store::{Bearer, Database, Home, Token};

use crate::error::{self, Error, Result, say};
use crate::read::{describe, print_json, print_lines};
use crate::run::values;

const TOKEN_CHARS_MIN: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a new token for somebody else; only its hash is kept
    Create {
        #[arg(long, value_parser = values::name)]
        user: String,
        #[arg(long, alias = "group", value_name = "LIST", value_delimiter = ',', value_parser = values::name)]
        groups: Vec<String>,
        /// Let it act on anybody's jobs, and read their logs
        #[arg(long)]
        admin: bool,
    },
    /// List the tokens that were created
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Make a token useless at once
    Revoke {
        /// As `remuster token list` shows it
        id: String,
    },
}

pub fn main(args: Args) -> Result<ExitCode> {
    let home = error::home()?;
    let failed = |error| Error::home(&home, error);
    let mut database = Database::open(&home).map_err(failed)?;
    match args.action {
        None => print_lines(&[of_home(&home)?])?,
        Some(Action::Create { user, groups, admin }) => {
            let (secret, created_at_ms) =
                (values::fresh_secret(), remuster_controller::wall_clock());
            let hash = token_hash(&secret);
            let token = Token {
                id: hash[..12].to_owned(),
                bearer: Bearer { user, groups, admin },
                created_at_ms,
            };
            database.add_token(&hash, &token).map_err(failed)?;
            print_lines(&[secret])?;
            say(
                "Its bearer sets REMUSTER_TOKEN to this, and can then run any command as the server's user.",
            );
        }
        Some(Action::List { json: true }) => print_json(&database.tokens().map_err(failed)?)?,
        Some(Action::List { json: false }) => {
            let row = |Token { id, bearer, created_at_ms }| {
                let admin = if bearer.admin { "yes" } else { "no" };
                [
                    id,
                    bearer.user,
                    bearer.groups.join(","),
                    admin.into(),
                    describe::local_time(created_at_ms),
                ]
            };
            let header = ["ID", "USER", "GROUPS", "ADMIN", "CREATED"].map(String::from);
            let rows =
                [header].into_iter().chain(database.tokens().map_err(failed)?.into_iter().map(row));
            print_lines(&describe::table(&rows.collect::<Vec<_>>()))?
        }
        Some(Action::Revoke { id }) => {
            if !database.revoke_token(&id).map_err(failed)? {
                return Err(Error::input(
                    format!("there is no token `{id}`"),
                    "`remuster token list` shows their ids",
                ));
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The token of the user who runs the server, made on first use.
pub fn of_home(home: &Home) -> Result<String> {
    let path = home.token_path();
    let text =
        home.secret(&path, &values::fresh_secret()).map_err(|error| Error::home(home, error))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.len() < TOKEN_CHARS_MIN {
        let cause =
            format!("the token in {} is shorter than {TOKEN_CHARS_MIN} characters", path.display());
        return Err(Error::input(cause, "delete the file, and a new one is made"));
    }
    Ok(token.to_owned())
}

/// The user who runs this process. `id` also knows those of LDAP and the like.
pub fn owner() -> Bearer {
    let ask = |flag| {
        let output = Command::new("id").arg(flag).output().ok()?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
            .filter(|text| !text.is_empty())
    };
    let user = ask("-un").unwrap_or_else(|| rustix::process::geteuid().as_raw().to_string());
    let groups = ask("-Gn").unwrap_or_default().split_whitespace().map(str::to_owned).collect();
    Bearer { user, groups, admin: true }
}
