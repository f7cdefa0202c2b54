//! Whether the kubeconfig's user can run jobs in its cluster.

use remuster_formats::job::REMUSTER;
use serde_json::{Value, json};

use crate::api::{Kind, parse};
use crate::{Trouble, connect, trouble};

const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// Returns what was found, or the first problem.
pub async fn checkup() -> Result<String, Trouble> {
    let api = connect().await?;
    let version: Value =
        api.get("/version").await.map_err(|failure| trouble("the cluster", &failure))?;
    let kinds = api.text(&format!("/apis/{REMUSTER}")).await;
    kinds.map_err(|failure| trouble(&format!("the kinds of {REMUSTER}"), &failure))?;
    let (namespace, group) = (api.client.default_namespace(), REMUSTER.split('/').next());
    let attributes = json!({
        "namespace": namespace, "verb": "create", "group": group, "resource": Kind::JOB.plural,
    });
    let review =
        api.post(ACCESS_REVIEWS, &json!({"spec": {"resourceAttributes": attributes}})).await;
    let review: Value =
        review.and_then(|text| parse(&text)).map_err(|failure| trouble("the cluster", &failure))?;
    if review["status"]["allowed"] != true {
        let hint = "ask for the role `edit` there, or choose another namespace in the kubeconfig";
        return Err((format!("you may not create Jobs in the namespace {namespace}"), hint.into()));
    }
    let version = version["gitVersion"].as_str().unwrap_or_default();
    Ok(format!("{version}, and you may create Jobs in the namespace {namespace}"))
}
