//! `remuster token`

use std::process::ExitCode;

use remuster_store::{Database, Principal, Token};
use remuster_web::api::token_hash;

use crate::access::token_of;
use crate::args::values;
use crate::display::{describe, print_json, print_lines};
use remuster_launcher::{Error, Result, say};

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
    let home = remuster_launcher::home()?;
    let failed = |error| Error::home(&home, error);
    let mut database = Database::open(&home).map_err(failed)?;
    match args.action {
        None => print_lines(&[token_of(&home)?])?,
        Some(Action::Create { user, groups, admin }) => {
            let (secret, created_at_ms) =
                (remuster_launcher::fresh_secret(), remuster_controller::wall_clock());
            let hash = token_hash(&secret);
            let token = Token {
                id: hash[..12].to_owned(),
                principal: Principal { user, groups, admin },
                created_at_ms,
            };
            database.add_token(&hash, &token).map_err(failed)?;
            print_lines(&[secret])?;
            say(
                "Its holder sets REMUSTER_TOKEN to this, and can then run any command as the server's user.",
            );
        }
        Some(Action::List { json: true }) => print_json(&database.tokens().map_err(failed)?)?,
        Some(Action::List { json: false }) => {
            let row = |Token { id, principal, created_at_ms }| {
                let admin = if principal.admin { "yes" } else { "no" };
                [
                    id,
                    principal.user,
                    principal.groups.join(","),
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
