//! Migrates states from format 1, in which each kind of work kept its own incidents and retries, to
//! format 2, in which a job has one journal and one budget.
//!
//! A part whose own format is unchanged is copied whole, and its fields that have moved are ignored
//! when it is read. Damaged input gives output that cannot be read, and never a panic.

use serde_json::{Map, Value, json};

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// `value`, or `default` for a field that format 1 could leave out.
fn or(value: &Value, default: Value) -> Value {
    if value.is_null() { default } else { value.clone() }
}

/// A copy of `object` with the fields of `changes`.
fn with(object: &Value, changes: Value) -> Value {
    let all = fields(object).chain(fields(&changes));
    Value::Object(all.map(|(name, value)| (name.clone(), value.clone())).collect())
}

fn millis(duration: &Value) -> u64 {
    number(&duration["secs"])
        .saturating_mul(1000)
        .saturating_add(number(&duration["nanos"]) / 1_000_000)
}

/// A journal's entry for an incident that is open.
fn entry(incident: &Value, down_since: Option<u64>, down_ms: u64, phase: Value) -> Value {
    json!({"incident": incident, "is_open": true, "down_since": down_since, "down_ms": down_ms, "phase": phase})
}

/// An open entry for an incident whose downtime is the sum of its phases. `phase` is the current one.
fn phased_entry(incident: &Value, phase: Value) -> Value {
    let counted_ms = number(&incident["downtime_ms"]);
    let phases_ms =
        fields(&incident["phases_ms"]).map(|(_, ms)| number(ms)).fold(0, u64::saturating_add);
    let down_since =
        phase[1].as_u64().map(|at| at.saturating_sub(phases_ms.saturating_sub(counted_ms)));
    entry(incident, down_since, counted_ms, phase)
}

/// Builds a journal. `records` has the fields that the histories of gangs and of pods had in common.
fn journal(created_at: &Value, records: &Value, entries: Vec<Value>) -> Value {
    let by_number =
        entries.into_iter().map(|entry| (entry["incident"]["number"].to_string(), entry));
    json!({
        "created_at": created_at,
        "ended_at": records["ended_at"],
        "attempt": records["attempt"],
        "last_number": records["incident_count"],
        "merged_count": number(&records["absorbed"]),
        "entries": Map::from_iter(by_number),
        "downtime_ms": records["downtime_ms"],
        "counted_until": number(&records["up_since"]),
    })
}

fn budget(planner: &Value) -> Value {
    json!({
        "job": planner,
        "pods": [],
        "pod_retries_used": 0,
        "replacements": 0,
        "retried": planner["retried"],
        "cold_errors": or(&planner["cold_errors"], json!([])),
        "tried_cold": planner["tried_cold"] == true,
    })
}

pub fn launched_job(old: &Value) -> Value {
    let (history, group) = (&old["history"], &old["gang"]);
    let outage = Some(&history["outage"]).filter(|outage| !outage.is_null());
    let closed = |incident| with(&entry(incident, None, 0, Value::Null), json!({"is_open": false}));
    let open = outage.map(|outage| {
        phased_entry(&outage["incident"], json!([outage["phase"], outage["phase_began_at"]]))
    });
    let entries = items(&history["recent"]).map(closed).chain(open).collect();

    let attempt = number(&history["attempt"]["attempt"]);
    let formation = with(&group["formation"], json!({"attempt": attempt}));
    let batch = Some(&old["backlog"]).filter(|backlog| !backlog.is_null()).map(|backlog| {
        json!({"backlog": backlog, "workers": group["members"], "is_dealing": old["stage"] == "Working"})
    });
    let outage = outage.map(|outage| {
        json!({"incident": outage["incident"]["number"], "baseline": outage["owed"], "relaunched": outage["relaunched"]})
    });
    let parts = json!({
        "group": with(group, json!({"formation": formation})),
        "batch": batch,
        "attempt": {
            "generation_began_at": history["epoch_began_at"],
            "steps_before": history["steps_before"],
            "refreshed_at": history["refreshed_at"],
            "has_whole_checkpoint": history["has_whole_checkpoint"] == true,
            "saved_step": old["checkpointed"],
        },
        "outage": {"current": outage},
    });
    json!({
        "journal": journal(&history["created_at"], history, entries),
        "budget": budget(&old["planner"]),
        "gang": with(old, parts),
    })
}

pub fn job(old: &Value) -> Value {
    let inherited = json!({"inherited_secrets": or(&old["inherited_secrets"], json!([]))});
    let tasks: Vec<Value> =
        items(&old["replicas"]).map(|replicas| json!({"active": replicas})).collect();
    let pods = json!({
        "submission": with(&old["submission"], inherited),
        "lifecycle": {
            "phase": old["phase"],
            "ending": old["ending"],
            "started_at": old["started_at"],
            "restart_at": old["restart_at"],
        },
        "replicas": {"tasks": tasks},
        "timers": {"delayed": old["timers"]},
        "last_serial": old["serials"],
        "split_since": old["split_since"],
    });
    let rest = if old["gang"].is_null() { job_of_pods(old) } else { job_of_gang(old) };
    with(&rest, json!({"pods": pods}))
}

fn job_of_gang(old: &Value) -> Value {
    let launched = launched_job(&old["gang"]);
    let times =
        json!({"created_at": old["submission"]["at"], "ended_at": old["records"]["ended_at"]});
    json!({
        "journal": with(&launched["journal"], times),
        "budget": with(&launched["budget"], json!({"replacements": old["planner"]["node_restarts"]})),
        "work": {"gang": {
            "gang": launched["gang"],
            "incidents_seen": old["incidents_seen"],
            "losses": {"last": old["loss"]},
        }},
    })
}

fn job_of_pods(old: &Value) -> Value {
    let (records, serving, managed) = (&old["records"], &old["serving"], &old["managed"]);
    let mut entries = Vec::new();
    let mut open = Vec::new();
    for item in items(&records["open"]) {
        let incident = &item[0];
        let down_since = incident["at_ms"].as_u64().filter(|_| incident["action"] == "restart");
        entries.push(entry(incident, down_since, 0, Value::Null));
        open.push(json!({"number": incident["number"], "slot": item[1], "last_serial": item[2]}));
    }
    let plain = json!({"open": open, "losses": {"last": old["loss"]}});

    let unavailable_since =
        serving["short_since"].as_u64().filter(|_| serving["has_served"] == true);
    let work = if !serving.is_null() {
        json!({"service": service(serving, unavailable_since, &mut entries)})
    } else if !managed.is_null() {
        let switch = &old["switch"];
        let switch =
            (!switch.is_null()).then(|| json!({"backup": switch[0], "relieved": switch[1]}));
        json!({"managed": {"managed": recovery(managed, &mut entries), "plain": plain, "switch": switch}})
    } else if old["submission"]["manifest"]["recovery"].is_null() {
        json!({"plain": plain})
    } else {
        // A gang that has had no pod yet is rebuilt from the spec.
        Value::Null
    };

    let downtime = json!({
        "downtime_ms": number(&records["downtime_ms"]).saturating_add(millis(&managed["downtime"])),
        "unavailable_since": unavailable_since,
    });
    let mut of_pods = Vec::new();
    for (task, replicas) in items(&old["replicas"]).enumerate() {
        for (index, replica) in
            fields(replicas).filter(|(_, replica)| !replica["planner"].is_null())
        {
            of_pods.push(
                json!([{"task": task, "index": index.parse::<u32>().ok()}, replica["planner"]]),
            );
        }
    }
    let pod_retries_used =
        number(&records["retries_used"]).saturating_sub(number(&old["planner"]["retries_used"]));
    json!({
        "journal": with(&journal(&old["submission"]["at"], records, entries), downtime),
        "budget": with(&budget(&old["planner"]), json!({"pods": of_pods, "pod_retries_used": pod_retries_used})),
        "work": work,
    })
}

/// Moves a service's open incidents to `entries`, and returns the rest of it.
fn service(old: &Value, unavailable_since: Option<u64>, entries: &mut Vec<Value>) -> Value {
    let mut open = Vec::new();
    for outage in items(&old["outages"]) {
        let incident = &outage["incident"];
        let down_since = unavailable_since.map(|since| since.max(number(&incident["at_ms"])));
        entries.push(entry(incident, down_since, millis(&outage["down"]), Value::Null));
        open.push(with(outage, json!({"incident": incident["number"]})));
    }
    json!({
        "availability": old,
        "endpoints": old,
        "outages": {"open": open},
        "back_offs": old["retries"],
        "fallen": old["fallen"],
    })
}

/// Moves the incident of a managed job's round to `entries`, and returns the rest of its recovery.
fn recovery(old: &Value, entries: &mut Vec<Value>) -> Value {
    let round = &old["round"];
    if round.is_null() {
        return old.clone();
    }
    entries.push(phased_entry(&round["incident"], round["phase"].clone()));
    with(old, json!({"round": with(round, json!({"incident": round["incident"]["number"]}))}))
}

/// Migrates a foreign job. `old` is the whole record on a PodGroup, which had the job's fields among its own.
pub fn foreign_job(old: &Value) -> Value {
    let mut entries = Vec::new();
    let managed = recovery(&old["managed"], &mut entries);
    let last_number =
        fields(&old["incidents"]).map(|(_, incident)| number(&incident["number"])).max();
    let records = json!({"incident_count": last_number.unwrap_or(0), "downtime_ms": millis(&old["managed"]["downtime"])});
    json!({"journal": journal(&old["met_at"], &records, entries), "managed": managed})
}
