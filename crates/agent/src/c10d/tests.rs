use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::session::serve;
use super::table::Table;

const HELLO: &[u8] = b"\0\xce\xf7\x85\x3c";

fn number(value: usize) -> Vec<u8> {
    (value as u64).to_ne_bytes().into()
}

fn string(text: &str) -> Vec<u8> {
    [number(text.len()), text.into()].concat()
}

/// Returns the server's replies to a client that sends `requests` and hangs up.
async fn exchange(table: &Arc<Table>, requests: &[u8]) -> Vec<u8> {
    let ((mut client, server), mut replies) = (tokio::io::duplex(1 << 20), Vec::new());
    client.write_all(&[HELLO, requests].concat()).await.unwrap();
    client.shutdown().await.unwrap();
    let _ = tokio::join!(serve(server, table.clone()), client.read_to_end(&mut replies));
    replies
}

#[test]
fn fuzz_requests_never_harm_the_next_client() {
    let (key, value, list) = (string("k"), string("41"), [number(1), string("k")].concat());
    let arguments = |opcode| match opcode {
        1 | 9 | 14 => [&*key, &value].concat(),
        2 => [&*key, &value, &value].concat(),
        3 | 8 | 15 | 16 => key.clone(),
        4 | 18 => [key.clone(), number(2)].concat(),
        5 | 6 | 10 => list.clone(),
        11 => [&*list, &value].concat(),
        13 => b"ping".into(),
        _ => Vec::new(),
    };
    let mut samples: Vec<_> =
        (1..=18).map(|opcode| [vec![opcode], arguments(opcode)].concat()).collect();
    samples.extend([samples.concat(), samples.iter().rev().flatten().copied().collect()]);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    remuster_fuzz::bytes(5000, &samples, |requests| {
        let table = Arc::new(Table::default());
        runtime.block_on(exchange(&table, requests));
        assert_eq!(table.lock().waiting(), 0);
        let set_and_get = [&[1], &*key, &value, &[3], &key].concat();
        assert_eq!(runtime.block_on(exchange(&table, &set_and_get)), value);
    });
}

#[tokio::test]
async fn a_small_request_cannot_ask_for_a_huge_reply() {
    let table = Arc::new(Table::default());
    table.lock().set("k".into(), vec![0; 1 << 20]);
    let ask = |count| [vec![10], number(count), string("k").repeat(count)].concat();
    assert_eq!(exchange(&table, &ask(2)).await.len(), 2 * (8 + (1 << 20)));
    assert_eq!(exchange(&table, &ask(100_000)).await, b"");
}
