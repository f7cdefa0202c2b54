//! Who has made a request, and what they may see and do.

use std::sync::Arc;

use futures_util::future::try_join_all;
use remuster_controller::server::Handle;
use remuster_controller::server::api::Refusal;
use remuster_controller::server::cluster::{Account, Registry, Right};
use remuster_core::model::cost::Costs;
use remuster_core::model::record::Summary;
use remuster_store::Principal;

#[derive(Clone)]
pub(crate) enum Caller {
    /// The holder of one of the server's own tokens.
    Token(Principal),
    /// A user of the cluster, whose RBAC decides.
    Account(Arc<Account>, Arc<dyn Registry>),
}

impl Caller {
    /// The caller as the engine is to see it, once [`Caller::require`] has passed.
    pub fn principal(&self) -> Principal {
        match self {
            Caller::Token(principal) => principal.clone(),
            Caller::Account(account, _) => {
                Principal { user: account.username.clone(), groups: Vec::new(), admin: true }
            }
        }
    }

    /// Refuses a caller without `right`. What a token may do with a job is left to the engine, which knows queues.
    pub async fn require(&self, right: Right<'_>) -> Result<(), Refusal> {
        let (user, hint) = match (self, right) {
            (Caller::Account(account, cluster), _) if !cluster.allows(account, right).await? => {
                (&account.username, "ask the cluster's admin for a role that allows it")
            }
            (Caller::Token(who), Right::ChangeNodes | Right::ChangeQueues) if !who.admin => (
                &who.user,
                "this is for admins; use the server's own token, or one made with --admin",
            ),
            (Caller::Token(who), Right::Submit { namespace, .. })
                if !(who.admin
                    || who.user == namespace
                    || who.groups.iter().any(|own| own == namespace)) =>
            {
                (&who.user, "use a token whose user or group has the namespace's name")
            }
            _ => return Ok(()),
        };
        let what = match right {
            Right::SeeJobs { .. } => "see the jobs of all namespaces".into(),
            Right::ReadOutput { namespace } => format!("read logs in the namespace {namespace}"),
            Right::Act { namespace, .. } => format!("change jobs in the namespace {namespace}"),
            Right::Submit { namespace, .. } => format!("create jobs in the namespace {namespace}"),
            Right::Delete { namespace, .. } => format!("delete jobs in the namespace {namespace}"),
            Right::SeeNodes => "list nodes".into(),
            Right::ChangeNodes => "change nodes".into(),
            Right::ChangeQueues => "change the queues".into(),
        };
        Err(Refusal::new(Refusal::FORBIDDEN, format!("{user} may not {what}"), hint))
    }

    /// Queues show what each tenant uses, so they are only for those who may see all jobs.
    pub async fn visible_costs(&self, costs: Costs) -> Costs {
        match self.require(Right::SeeJobs { namespace: None }).await {
            Ok(()) => costs,
            Err(_) => Costs { queues: Vec::new(), ..costs },
        }
    }

    pub async fn require_to_act(&self, job: &Summary) -> Result<(), Refusal> {
        self.require(Right::Act { namespace: job.namespace(), is_service: job.service.is_some() })
            .await
    }

    /// A job's output may hold anything, so with a token it takes the right to stop the job.
    pub async fn may_read_output(
        &self,
        server: Option<&Handle>,
        job: &Summary,
    ) -> Result<bool, Refusal> {
        match (self, server) {
            (Caller::Account(account, cluster), _) => {
                cluster.allows(account, Right::ReadOutput { namespace: job.namespace() }).await
            }
            (Caller::Token(who), _) if who.admin || job.user.as_ref() == Some(&who.user) => {
                Ok(true)
            }
            (Caller::Token(who), Some(server)) => {
                server.may_administer(&job.uid, who.clone()).await
            }
            (Caller::Token(_), None) => Ok(false),
        }
    }

    /// The namespaces whose jobs the caller may see, or `None` for all. `in_use` gives those that have any.
    pub async fn namespaces(
        &self,
        in_use: impl Future<Output = Result<Vec<String>, Refusal>>,
    ) -> Result<Option<Vec<String>>, Refusal> {
        let Caller::Account(account, cluster) = self else { return Ok(None) };
        if cluster.allows(account, Right::SeeJobs { namespace: None }).await? {
            return Ok(None);
        }
        let visible = in_use.await?.into_iter().map(|name| async move {
            let is_open =
                cluster.allows(account, Right::SeeJobs { namespace: Some(&name) }).await?;
            Ok::<_, Refusal>(is_open.then_some(name))
        });
        Ok(Some(try_join_all(visible).await?.into_iter().flatten().collect()))
    }
}
