//! What the annotations of a namespace say of its jobs. Only a cluster's admins can write those.

use remuster_core::model::resources::{CPU, MEMORY, Resources};
use remuster_formats::quantity;
use remuster_scheduler::Namespace;

use crate::objects::{Amounts, Meta};

const GROUPS: &str = "remuster.dev/groups";
const YUNIKORN: &str = "yunikorn.apache.org/";
/// OpenShift gives each namespace a range of user ids, and refuses a pod that asks for another.
const USER_RANGE: &str = "openshift.io/sa.scc.uid-range";

pub fn assigns_users(namespace: &Meta) -> bool {
    namespace.annotations.contains_key(USER_RANGE)
}

/// The namespace's settings, and what is wrong with the annotations that have been left out.
pub fn settings(namespace: &Meta) -> (Namespace, Vec<String>) {
    let note = |key: &str| {
        namespace.annotations.get(&format!("{YUNIKORN}{key}")).filter(|text| !text.is_empty())
    };
    let mut problems = Vec::new();
    let mut refuse =
        |key: &str, why: String| problems.push(format!("{YUNIKORN}{key} is ignored: {why}"));
    let mut resources = |key: &str, older: Amounts| {
        let given = note(key).map_or(Ok(older), |json| serde_json::from_str(json));
        let given =
            given.map_err(|_| r#"write JSON such as {"cpu": "64", "nvidia.com/gpu": "8"}"#.into());
        let amount =
            |(name, text): (String, String)| Ok((name.clone(), quantity::amount(&name, &text)?));
        let all = given.and_then(|given| given.into_iter().map(amount).collect());
        Resources(all.map_err(|why| refuse(key, why)).unwrap_or_default())
    };
    let older = [CPU, MEMORY]
        .into_iter()
        .filter_map(|name| Some((name.into(), note(&format!("namespace.max.{name}"))?.clone())));
    let max = resources("namespace.quota", older.collect());
    let guaranteed = resources("namespace.guaranteed", Amounts::new());
    let applications_max = note("namespace.maxApps").and_then(|text| {
        text.trim()
            .parse()
            .map_err(|_| refuse("namespace.maxApps", "write a whole number".into()))
            .ok()
    });
    // These are the groups in which Kubernetes puts the namespace's service accounts.
    let built_in = [
        "system:authenticated".into(),
        "system:serviceaccounts".into(),
        format!("system:serviceaccounts:{}", namespace.name),
    ];
    let listed = namespace.annotations.get(GROUPS).into_iter().flat_map(|list| list.split(','));
    let groups =
        listed.map(str::trim).filter(|name| !name.is_empty()).map(String::from).chain(built_in);
    let parent_queue = note("parentqueue").cloned();
    (
        Namespace { groups: groups.collect(), parent_queue, guaranteed, max, applications_max },
        problems,
    )
}
