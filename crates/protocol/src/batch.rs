use remuster_core::Signal;
use remuster_core::model::batch::{Failure, Pace, Ticket, TicketResult, Verdict, Work};
use remuster_core::model::node::{End, Generation, NodeId};

use crate::v1::{self, ticket_result, work};

impl From<Work> for v1::Work {
    fn from(Work { generation, job, attempt, issued, tickets, pace }: Work) -> v1::Work {
        let pace = match pace {
            Pace::Go => work::Pace::Go,
            Pace::Drain => work::Pace::Drain,
            Pace::Halt => work::Pace::Halt,
        };
        let ticket = |Ticket { serial, task, tries, from }| work::Ticket {
            serial,
            task,
            tries,
            from: from.map(|node| node.0),
        };
        let tickets = tickets.into_iter().map(ticket).collect();
        v1::Work {
            generation: generation.0,
            job: job.into(),
            attempt,
            issued,
            tickets,
            pace: pace.into(),
        }
    }
}

impl From<v1::Work> for Work {
    fn from(wire: v1::Work) -> Work {
        let pace = match wire.pace() {
            work::Pace::Go => Pace::Go,
            work::Pace::Drain => Pace::Drain,
            work::Pace::Halt => Pace::Halt,
        };
        let ticket = |work::Ticket { serial, task, tries, from }| Ticket {
            serial,
            task,
            tries,
            from: from.map(NodeId),
        };
        let v1::Work { generation, job, attempt, issued, tickets, .. } = wire;
        let tickets = tickets.into_iter().map(ticket).collect();
        Work { generation: Generation(generation), job: job.into(), attempt, issued, tickets, pace }
    }
}

impl From<TicketResult> for v1::TicketResult {
    fn from(TicketResult { serial, task, verdict }: TicketResult) -> v1::TicketResult {
        let verdict = match verdict {
            Verdict::Succeeded => ticket_result::Verdict::Succeeded(v1::Empty {}),
            Verdict::Returned => ticket_result::Verdict::Returned(v1::Empty {}),
            Verdict::Stopped => ticket_result::Verdict::Stopped(v1::Empty {}),
            Verdict::Unrecorded(why) => ticket_result::Verdict::Unrecorded(why),
            Verdict::Failed(failure) => {
                let Failure { number, end, temporary, evidence, detail } = *failure;
                let end = if let End::Signal(signal) = end { -signal.0 } else { end.code() };
                ticket_result::Verdict::Failed(ticket_result::Failure {
                    number,
                    end,
                    temporary,
                    evidence,
                    detail,
                })
            }
        };
        v1::TicketResult { serial, task, verdict: Some(verdict) }
    }
}

impl From<v1::TicketResult> for TicketResult {
    fn from(v1::TicketResult { serial, task, verdict }: v1::TicketResult) -> TicketResult {
        let verdict = match verdict {
            Some(ticket_result::Verdict::Succeeded(_)) => Verdict::Succeeded,
            Some(ticket_result::Verdict::Returned(_)) => Verdict::Returned,
            Some(ticket_result::Verdict::Stopped(_)) | None => Verdict::Stopped,
            Some(ticket_result::Verdict::Unrecorded(why)) => Verdict::Unrecorded(why),
            Some(ticket_result::Verdict::Failed(ticket_result::Failure {
                number,
                end,
                temporary,
                evidence,
                detail,
            })) => {
                let end = if end < 0 {
                    End::Signal(Signal(end.saturating_neg()))
                } else {
                    End::Code(end)
                };
                Verdict::Failed(Box::new(Failure { number, end, temporary, evidence, detail }))
            }
        };
        TicketResult { serial, task, verdict }
    }
}

#[test]
fn tickets_and_stubs_survive_the_wire() {
    let tickets = vec![Ticket { serial: 1, task: 2, tries: 3, from: Some(NodeId("n".into())) }];
    for pace in [Pace::Go, Pace::Drain, Pace::Halt] {
        let (job, tickets) = ("j".into(), tickets.clone());
        let work = Work { generation: Generation(4), job, attempt: 5, issued: 6, tickets, pace };
        assert_eq!(Work::from(v1::Work::from(work.clone())), work);
    }
    let failed = |end| {
        let (evidence, detail) = ("e".into(), "d".into());
        Verdict::Failed(Box::new(Failure { number: 7, end, temporary: true, evidence, detail }))
    };
    let ends = [End::Code(137), End::Signal(Signal::KILL)].map(failed);
    let others = [Verdict::Succeeded, Verdict::Returned, Verdict::Stopped];
    for verdict in ends.into_iter().chain(others).chain([Verdict::Unrecorded("why".into())]) {
        let result = TicketResult { serial: 8, task: 9, verdict };
        assert_eq!(TicketResult::from(v1::TicketResult::from(result.clone())), result);
    }
}
