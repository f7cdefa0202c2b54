//! One client's requests.
//!
//! A request is an opcode byte and its arguments. Integers are native-endian, and a `u64` length
//! comes before each string or list. There is no error reply: a bad request closes the connection.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use remuster_core::model::training::Endpoint;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::table::{Bytes, Table};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const COMPARE_SET: u8 = 2;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const KEY_COUNT: u8 = 7;
const DELETE: u8 = 8;
const APPEND: u8 = 9;
const MULTI_GET: u8 = 10;
const MULTI_SET: u8 = 11;
const CANCEL_WAIT: u8 = 12;
const PING: u8 = 13;
const QUEUE_PUSH: u8 = 14;
const QUEUE_POP: u8 = 15;
const QUEUE_LENGTH: u8 = 16;
const LIST_KEYS: u8 = 17;
const BARRIER: u8 = 18;

const MAGIC: u32 = 0x3C85_F7CE;
const READY: u8 = 0;
const NOT_READY: u8 = 1;
const CANCELLED: u8 = 1;

// These limits are no lower than those of PyTorch's own server.
const STRING_BYTES_MAX: u64 = 64 << 20;
const LIST_LENGTH_MAX: u64 = 1 << 20;
/// A request may name one large value many times, and a reply is built in the agent's memory.
const REPLY_BYTES_MAX: usize = 1 << 30;

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    table: Arc<Table>,
) -> io::Result<()> {
    let mut session = Session { stream: BufReader::new(stream), table };
    if session.stream.read_u8().await? != VALIDATE || session.array().await? != MAGIC.to_ne_bytes()
    {
        return Err(invalid());
    }
    loop {
        let opcode = session.stream.read_u8().await?;
        let reply = session.answer(opcode).await?;
        session.stream.write_all(&reply).await?;
    }
}

/// Asks another node's store whether it has `key`.
pub async fn has_key(store: &Endpoint, key: &[u8]) -> io::Result<bool> {
    let host = if store.host.is_empty() { "127.0.0.1" } else { &store.host };
    let mut stream = TcpStream::connect((host, store.port)).await?;
    let request = [&[VALIDATE][..], &MAGIC.to_ne_bytes(), &[CHECK], &number(1), &string(key)];
    stream.write_all(&request.concat()).await?;
    Ok(stream.read_u8().await? == READY)
}

fn invalid() -> io::Error {
    ErrorKind::InvalidData.into()
}

fn number(value: usize) -> Bytes {
    (value as u64).to_ne_bytes().to_vec()
}

fn string(value: &[u8]) -> Bytes {
    [&number(value.len()), value].concat()
}

struct Session<S> {
    stream: BufReader<S>,
    table: Arc<Table>,
}

impl<S: AsyncRead + Unpin> Session<S> {
    async fn answer(&mut self, opcode: u8) -> io::Result<Bytes> {
        Ok(match opcode {
            PING => self.array::<4>().await?.to_vec(),
            SET | APPEND | QUEUE_PUSH => {
                let (key, value) = (self.string().await?, self.string().await?);
                match opcode {
                    SET => self.table.lock().set(key, value),
                    APPEND => self.table.lock().append(key, value),
                    _ => self.table.lock().push(key, value),
                }
                Vec::new()
            }
            MULTI_SET => {
                for _ in 0..self.length(LIST_LENGTH_MAX).await? {
                    let (key, value) = (self.string().await?, self.string().await?);
                    self.table.lock().set(key, value);
                }
                Vec::new()
            }
            COMPARE_SET => {
                let (key, expected, desired) =
                    (self.string().await?, self.string().await?, self.string().await?);
                string(&self.table.lock().compare_set(key, expected, desired))
            }
            GET | MULTI_GET => {
                let keys =
                    if opcode == GET { vec![self.string().await?] } else { self.strings().await? };
                let table = self.table.lock();
                let values =
                    || keys.iter().map(|key| table.get(key).map_or(&[][..], Vec::as_slice));
                if values().map(<[u8]>::len).sum::<usize>() > REPLY_BYTES_MAX {
                    return Err(invalid());
                }
                values().flat_map(string).collect()
            }
            ADD => {
                let (key, amount) = (self.string().await?, i64::from_ne_bytes(self.array().await?));
                self.table.lock().add(key, amount).ok_or_else(invalid)?.to_ne_bytes().to_vec()
            }
            CHECK => {
                let keys = self.strings().await?;
                let table = self.table.lock();
                vec![if keys.iter().all(|key| table.has(key)) { READY } else { NOT_READY }]
            }
            WAIT => {
                let keys = self.strings().await?;
                self.wait(&keys, None).await?
            }
            BARRIER => {
                let (key, size) = (self.string().await?, i64::from_ne_bytes(self.array().await?));
                self.table.lock().add(key.clone(), 1).ok_or_else(invalid)?;
                self.wait(&[key], Some(size)).await?
            }
            CANCEL_WAIT => vec![CANCELLED],
            DELETE => {
                let key = self.string().await?;
                number(self.table.lock().delete(&key).into())
            }
            KEY_COUNT => number(self.table.lock().keys().len()),
            LIST_KEYS => {
                let table = self.table.lock();
                number(table.keys().len())
                    .into_iter()
                    .chain(table.keys().flat_map(|key| string(key)))
                    .collect()
            }
            QUEUE_POP | QUEUE_LENGTH => {
                let key = self.string().await?;
                let mut table = self.table.lock();
                let length = number(table.queue_length(&key));
                let item = (opcode == QUEUE_POP).then(|| table.pop(&key)).flatten();
                [length, item.map(|item| string(&item)).unwrap_or_default()].concat()
            }
            _ => return Err(invalid()),
        })
    }

    /// Replies when all keys are ready. If the client sends a request first, which cancels the wait, there is
    /// no reply.
    async fn wait(&mut self, keys: &[Bytes], count: Option<i64>) -> io::Result<Bytes> {
        for key in keys {
            let Some(woken) = self.table.lock().watch(key, count) else { continue };
            let spoke = tokio::select! {
                biased;
                _ = woken => None,
                input = self.stream.fill_buf() => Some(input.map(|_| Vec::new())),
            };
            if let Some(no_reply) = spoke {
                self.table.lock().prune(key);
                return no_reply;
            }
        }
        Ok(vec![READY])
    }

    async fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    async fn length(&mut self, max: u64) -> io::Result<u64> {
        Some(u64::from_ne_bytes(self.array().await?))
            .filter(|&length| length <= max)
            .ok_or_else(invalid)
    }

    async fn string(&mut self) -> io::Result<Bytes> {
        let mut bytes = vec![0; self.length(STRING_BYTES_MAX).await? as usize];
        self.stream.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    async fn strings(&mut self) -> io::Result<Vec<Bytes>> {
        let mut strings = Vec::new();
        for _ in 0..self.length(LIST_LENGTH_MAX).await? {
            strings.push(self.string().await?);
        }
        Ok(strings)
    }
}
