//! Handles the calls of the Recover and PubFault services.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use remuster_controller::server::managers::{Ask, ManagerAnswer, ManagerCall};
use remuster_controller::server::{Handle, PublicRefusal};
use remuster_core::model::manager::{Refusal, Report};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::wire::pub_fault_server::PubFault;
use crate::wire::recover_server::Recover;
use crate::{Settings, reports, subscription, wire};

const UNREGISTERED: i32 = 400;
const OFF: i32 = 403;
const UNINITIALISED: i32 = 408;
const BAD_PARAMETER: i32 = 409;
const TOO_MANY: i32 = 410;
const UNKNOWN: i32 = 502;
const JOB_BYTES_MAX: usize = 128;
/// The role of the Python client, which handles each signal in turn, and so loses none.
const PATIENT_ROLE: &str = "master agent";

/// The handler of one connection's calls.
#[derive(Clone)]
pub struct Calls {
    pub handle: Handle,
    pub settings: Arc<Settings>,
    pub peer: IpAddr,
}

type Answer = Result<Response<wire::Status>, Status>;

fn answer(code: i32, info: impl Into<String>) -> Answer {
    Ok(Response::new(wire::Status { code, info: info.into() }))
}

/// The error for a server that is stopping. Clients retry a gRPC error, but take a status code as final.
fn stopping() -> Status {
    Status::unavailable("the server is stopping")
}

fn in_words(refusal: Refusal) -> (i32, String) {
    match refusal {
        Refusal::Unknown => {
            (UNKNOWN, "no such job is known, or the caller is not of its pods".into())
        }
        Refusal::Off => (OFF, "the job asks neither for recovery nor for hot switch".into()),
        Refusal::Uninitialised => (UNINITIALISED, "call Init first".into()),
        Refusal::Unregistered => (UNREGISTERED, "the job is not registered".into()),
        Refusal::NoSuchRank(rank) => (BAD_PARAMETER, format!("the job has no rank {rank}")),
    }
}

impl Calls {
    fn peer(&self) -> Option<IpAddr> {
        self.settings.checks_peers.then_some(self.peer)
    }

    async fn ask(&self, job: &str, ask: Ask) -> Result<ManagerAnswer, Status> {
        let job = job[..job.floor_char_boundary(JOB_BYTES_MAX)].into();
        self.handle.manager(ManagerCall { job, peer: self.peer(), ask }).await.ok_or_else(stopping)
    }

    async fn call(&self, job: &str, ask: Ask) -> Answer {
        let (code, info) = self.ask(job, ask).await?.err().map(in_words).unwrap_or_default();
        answer(code, info)
    }

    async fn report(&self, job: &str, report: Result<Report, String>) -> Answer {
        match report {
            Ok(report) => self.call(job, Ask::Report(report)).await,
            // If the job is not registered, that is reported instead, since a client can fix it.
            Err(why) => match self.ask(job, Ask::Report(Report::Faults(Vec::new()))).await? {
                Ok(_) => answer(BAD_PARAMETER, why),
                Err(refusal) => {
                    let (code, info) = in_words(refusal);
                    answer(code, info)
                }
            },
        }
    }
}

#[tonic::async_trait]
impl Recover for Calls {
    type SubscribeProcessManageSignalStream = tonic::codegen::BoxStream<wire::ProcessManageSignal>;

    async fn init(&self, request: Request<wire::ClientInfo>) -> Answer {
        self.call(&request.get_ref().job_id, Ask::Init).await
    }

    async fn register(&self, request: Request<wire::ClientInfo>) -> Answer {
        self.call(&request.get_ref().job_id, Ask::Register).await
    }

    async fn subscribe_process_manage_signal(
        &self,
        request: Request<wire::ClientInfo>,
    ) -> Result<Response<Self::SubscribeProcessManageSignalStream>, Status> {
        let (wire::ClientInfo { job_id, role }, calls) = (request.into_inner(), self.clone());
        let ((to, signals), (tell, told)) = (mpsc::channel(1), tokio::sync::oneshot::channel());
        // A task of its own makes sure to unsubscribe, even if the client leaves before the answer comes.
        tokio::spawn(async move {
            let answer = calls.ask(&job_id, Ask::Subscribe(calls.settings.timing)).await;
            match answer.and_then(|own| own.map_err(|refusal| Status::unknown(in_words(refusal).1)))
            {
                Ok(Some(own)) => {
                    let _ = tell.send(Ok(()));
                    let time = if role == PATIENT_ROLE {
                        Duration::ZERO
                    } else {
                        calls.settings.read_time
                    };
                    subscription::feed(calls.handle, job_id, own, time, to).await
                }
                other => drop(tell.send(other.map(drop))),
            }
        });
        told.await.map_err(|_| stopping())??;
        Ok(Response::new(Box::pin(ReceiverStream::new(signals).map(|signal| Ok(*signal)))))
    }

    async fn report_stop_complete(&self, request: Request<wire::StopCompleteRequest>) -> Answer {
        self.report(&request.get_ref().job_id, reports::stopped(request.get_ref())).await
    }

    async fn report_recover_strategy(
        &self,
        request: Request<wire::RecoverStrategyRequest>,
    ) -> Answer {
        self.report(&request.get_ref().job_id, reports::offer(request.get_ref())).await
    }

    async fn report_recover_status(&self, request: Request<wire::RecoverStatusRequest>) -> Answer {
        self.report(&request.get_ref().job_id, reports::status(request.get_ref())).await
    }

    async fn report_process_fault(&self, request: Request<wire::ProcessFaultRequest>) -> Answer {
        self.report(&request.get_ref().job_id, reports::faults(request.get_ref())).await
    }

    async fn health_check(&self, _: Request<wire::ClientInfo>) -> Answer {
        answer(0, "")
    }
}

#[tonic::async_trait]
impl PubFault for Calls {
    async fn send_public_fault(
        &self,
        request: Request<wire::PublicFaultRequest>,
    ) -> Result<Response<wire::RespStatus>, Status> {
        let taken = match reports::public(request.into_inner()).check(&self.settings.rules) {
            Ok(claims) => self.handle.public(claims, self.peer()).await.ok_or_else(stopping)?,
            Err(why) => Err(PublicRefusal::Invalid(why)),
        };
        let (code, info) = match taken {
            Ok(()) => (0, String::new()),
            Err(PublicRefusal::Invalid(why)) => (BAD_PARAMETER, why),
            Err(PublicRefusal::TooMany(why)) => (TOO_MANY, why),
        };
        Ok(Response::new(wire::RespStatus { code, info }))
    }
}
