//! The commands that read. Most need no server, and read the home unless one is named.

pub mod explain;
pub mod jobs;
pub mod live;
pub mod logs;
pub mod queues;
pub mod report;
pub mod wait;

use remuster_controller::server::api::Page;
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Report, Summary};
use remuster_store::{Database, Home, Listed};

use crate::client::{Client, Server, job_path, with_query};
use remuster_launcher::{Error, Result};

#[derive(clap::Args)]
pub struct Which {
    /// A job's name, NAMESPACE/NAME, or the start of its UID [default: the newest job]
    #[arg(value_name = "NAME")]
    pub name: Option<String>,
    #[command(flatten)]
    pub server: Server,
}

#[expect(clippy::large_enum_variant, reason = "a command has only one")]
pub enum Source {
    /// The home and its database, which is `None` until the home has had a job.
    Home(Home, Option<Database>),
    Server(Box<Client>),
}

impl Source {
    pub fn open(server: &Server) -> Result<Source> {
        server.named()?.map_or_else(Source::home, |client| Ok(Source::Server(Box::new(client))))
    }

    pub fn home() -> Result<Source> {
        let home = remuster_launcher::home()?;
        let database = Database::open_existing(&home).map_err(|error| Error::home(&home, error))?;
        Ok(Source::Home(home, database))
    }

    /// Lists the jobs, newest first.
    pub fn jobs(&self, limit: Option<u32>) -> Result<Vec<Summary>> {
        let client = match self {
            Source::Server(client) => client,
            Source::Home(_, None) => return Ok(Vec::new()),
            Source::Home(home, Some(database)) => {
                let jobs = database.jobs(limit, None).map_err(|error| Error::home(home, error))?;
                return Ok(jobs.into_iter().map(|job| job.summary).collect());
            }
        };
        let mut jobs: Vec<Summary> = Vec::new();
        loop {
            let wanted =
                limit.map_or(u32::MAX, |limit| limit - jobs.len() as u32).min(Page::LIMIT_MAX);
            let page =
                Page { limit: Some(wanted), before: jobs.last().map(|job| job.uid.to_string()) };
            let page: Vec<Summary> = client.get(&with_query("/v1/jobs", &page))?;
            let last = page.len() < Page::LIMIT_MAX as usize;
            jobs.extend(page);
            if last {
                return Ok(jobs);
            }
        }
    }

    /// Finds the job with this name, or the newest job if no name is given.
    pub fn find(&self, name: Option<&str>) -> Result<Listed> {
        let Some(name) = name else {
            let newest = self.jobs(Some(1))?.pop().ok_or_else(|| self.lacks(None))?;
            return self.find(Some(&newest.uid));
        };
        match self {
            Source::Server(_) => Ok(Listed {
                summary: self.report(&name.into())?.job,
                logs_pruned: false,
                served: true,
                mirrored: false,
            }),
            Source::Home(_, None) => Err(self.lacks(Some(name))),
            Source::Home(home, Some(database)) => database
                .find(name)
                .map_err(|error| Error::home(home, error))?
                .ok_or_else(|| self.lacks(Some(name))),
        }
    }

    pub fn report(&self, uid: &Uid) -> Result<Report> {
        match self {
            Source::Server(client) => client.get(&job_path(uid, "")),
            Source::Home(home, database) => {
                let report = database.as_ref().map(|database| database.report(uid)).transpose();
                report
                    .map_err(|error| Error::home(home, error))?
                    .flatten()
                    .ok_or_else(|| self.lacks(Some(uid)))
            }
        }
    }

    fn lacks(&self, name: Option<&str>) -> Error {
        let wanted = name.map(|name| format!(" named `{name}`")).unwrap_or_default();
        let hint = "`remuster jobs` lists the jobs, and REMUSTER_HOME chooses the home";
        Error::input(format!("there is no job{wanted} {}", self.place()), hint)
    }

    fn place(&self) -> String {
        match self {
            Source::Home(home, _) => format!("in {}", home.path().display()),
            Source::Server(_) => "on that server".into(),
        }
    }
}

impl Which {
    pub fn find(&self) -> Result<(Source, Listed)> {
        let source = Source::open(&self.server)?;
        let job = source.find(self.name.as_deref())?;
        Ok((source, job))
    }
}
