//! What a container asks for.

use remuster_core::model::resources::{CPU, MEMORY, Resources};

use super::notes::Notes;
use super::pod::Keys;
use crate::quantity::{self, STORAGE};
use crate::wording::quoted;
use crate::yaml::Field;

const KEYS: Keys = Keys { honoured: "requests limits", ignored: "claims" };

pub fn flat_or_nested<'a>(field: Field<'a>, notes: &mut Notes<'a>) -> Resources {
    if field.keys().any(|key| KEYS.has(key)) { nested(field, notes) } else { flat(field, notes) }
}

pub fn flat<'a>(field: Field<'a>, notes: &mut Notes<'a>) -> Resources {
    without_zeros(amounts(field, notes))
}

/// The requests, and the limits of whatever has no request.
pub fn nested<'a>(field: Field<'a>, notes: &mut Notes<'a>) -> Resources {
    KEYS.check(field, notes);
    let (requests, limits) = (field.get("requests"), field.get("limits"));
    let mut needs = amounts(requests, notes);
    for (name, limit) in amounts(limits, notes).0 {
        if name == CPU || name == MEMORY {
            notes.ignore("limits as caps on CPU and memory", limits);
        }
        if needs.get(&name) > limit {
            let cause = format!("the request for {} is above its limit", quoted(&name));
            requests.find(&name).unwrap_or(requests).error(cause, "lower it, or raise the limit");
        }
        needs.0.entry(name).or_insert(limit);
    }
    without_zeros(needs)
}

fn amounts<'a>(mapping: Field<'a>, notes: &mut Notes<'a>) -> Resources {
    let mut amounts = Resources::default();
    for (key, field) in mapping.entries() {
        let unknown = |hint| field.error(format!("unknown resource {}", quoted(key)), hint);
        let Ok(name) = quantity::resource_name(key).map_err(unknown) else { continue };
        let Some(amount) = field.parse("an amount", |text| quantity::amount(name, text)) else {
            continue;
        };
        if name == MEMORY && field.peek().is_some_and(|text| text.ends_with('m')) {
            field.warn("`m` means thousandths of a byte", "write Mi for mebibytes");
        }
        // No local node offers it, so a job that kept it would wait for ever.
        if name == STORAGE {
            notes.ignore(STORAGE, field);
        } else if amounts.0.insert(name.to_owned(), amount).is_some() {
            field.error(format!("{} is given twice", quoted(name)), "keep one of its two names");
        }
    }
    amounts
}

fn without_zeros(mut resources: Resources) -> Resources {
    resources.0.retain(|_, amount| *amount > 0);
    resources
}

pub fn has_whole_cpus(container: Field) -> bool {
    let all = container.get("resources");
    let cpu = all.get("requests").get(CPU).or(all.get("limits").get(CPU)).or(all.get(CPU));
    matches!(cpu.peek().and_then(|text| quantity::scaled(text.trim(), 0)), Some((1.., true)))
}
