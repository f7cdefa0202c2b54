//! A job as a server has accepted it.

use super::manifest::Manifest;
use super::secrets::Secrets;
use super::time::Time;
use crate::model::id::Uid;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Submission {
    pub uid: Uid,
    pub manifest: Manifest,
    pub user: String,
    pub groups: Vec<String>,
    /// The full path of the queue that has accepted the job.
    pub queue: String,
    /// The working directory of containers that name none.
    pub directory: Option<String>,
    /// Authenticates what the training API puts in stores that others can reach.
    pub key: String,
    pub at: Time,
    /// The secrets of the server's environment that appear in the job's command, and those of a service's
    /// earlier versions.
    pub inherited_secrets: Vec<String>,
}

impl Submission {
    /// Treats those of `secrets` that appear in the job's command as the job's own.
    pub fn inherit_secrets(&mut self, secrets: &Secrets) {
        let mut words = self.manifest.command();
        let recovery = self.manifest.recovery.iter();
        words.extend(recovery.flat_map(|recovery| recovery.policy.restart_args.clone()));
        // Those of a service's earlier version stay, since it may be rolled back to.
        let mut found = secrets.within(&words);
        self.inherited_secrets.iter().for_each(|known| found.add(known));
        self.inherited_secrets = found.values().to_vec();
    }

    pub fn secrets(&self) -> Secrets {
        let mut secrets = self.manifest.secrets();
        self.inherited_secrets.iter().for_each(|secret| secrets.add(secret));
        secrets
    }

    /// Blanks the job's secrets in these texts. Not every backend can do so in what pods report.
    pub fn blank<'a>(&self, texts: impl IntoIterator<Item = &'a mut String>) {
        let secrets = std::cell::LazyCell::new(|| self.secrets());
        texts.into_iter().for_each(|text| *text = secrets.blank(text));
    }
}

stored! {
    struct Submission {
        "uid" => uid: Uid,
        "manifest" => manifest: Manifest,
        "user" => user: String,
        "groups" => groups: Vec<String>,
        "queue" => queue: String,
        "directory" => directory: Option<String>,
        "key" => key: String,
        "at" => at: Time,
        #[serde(default)] "inherited_secrets" => inherited_secrets: Vec<String>,
    }
}
