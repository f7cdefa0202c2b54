use std::fs::File;

use super::*;

fn record(number: u64, bytes: &[u8]) -> Record {
    Record {
        time: Time(number),
        attempt: 1,
        source: Source::Stderr { rank: 2 },
        bytes: bytes.to_vec(),
    }
}

fn drain(reader: &mut Reader) -> Vec<Entry> {
    std::iter::from_fn(|| reader.read().unwrap()).collect()
}

#[test]
fn the_format_is_fixed() {
    let logs = tempfile::tempdir().unwrap();
    Writer::new(logs.path(), "n0", 1 << 20).append(&record(7, b"hi")).unwrap();
    let expected = b"remuster-log 1\n\x02\0\0\0\x07\0\0\0\0\0\0\0\x01\0\0\0\x02\0\0\0\x02hi";
    assert_eq!(fs::read(logs.path().join("n0/000000.log")).unwrap(), expected);
}

#[test]
fn nodes_are_merged_by_time_and_can_be_followed() {
    let logs = tempfile::tempdir().unwrap();
    let mut reader = Reader::new(logs.path());
    assert_eq!(drain(&mut reader), []);
    let mut writers = ["a", "b"].map(|node| Writer::new(logs.path(), node, 1 << 20));
    for times in [0..4, 4..6] {
        times
            .clone()
            .for_each(|time| writers[time as usize % 2].append(&record(time, b"x")).unwrap());
        assert_eq!(
            drain(&mut reader),
            times.map(|time| Entry::Record(record(time, b"x"))).collect::<Vec<_>>()
        );
    }
}

#[test]
fn at_the_limit_the_start_and_the_end_are_kept() {
    let logs = tempfile::tempdir().unwrap();
    let mut writer = Writer::new(logs.path(), "n0", 64 << 10);
    (0..5000).for_each(|time| writer.append(&record(time, &[b'x'; 100])).unwrap());
    assert!(size(logs.path()) <= 64 << 10);
    let entries = drain(&mut Reader::new(logs.path()));
    assert_eq!(entries.first(), Some(&Entry::Record(record(0, &[b'x'; 100]))));
    assert_eq!(entries.last(), Some(&Entry::Record(record(4999, &[b'x'; 100]))));
    assert_eq!(entries.iter().filter(|entry| **entry == Entry::Gap).count(), 1);
}

#[test]
fn a_torn_record_costs_nothing_but_itself() {
    for cut in 1..=HEADER_BYTES as u64 + 4 {
        let logs = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(logs.path(), "n0", 1 << 20);
        writer
            .append(&record(1, b"kept"))
            .and_then(|()| writer.append(&record(2, b"torn")))
            .unwrap();
        let file = File::options().write(true).open(logs.path().join("n0/000000.log")).unwrap();
        file.set_len(file.metadata().unwrap().len() - cut).unwrap();
        Writer::new(logs.path(), "n0", 1 << 20).append(&record(3, b"next")).unwrap();
        assert_eq!(
            drain(&mut Reader::new(logs.path())),
            [record(1, b"kept"), record(3, b"next")].map(Entry::Record)
        );
    }
}

#[test]
fn fuzz_a_damaged_segment_keeps_what_comes_before_the_damage() {
    let logs = tempfile::tempdir().unwrap();
    let records = [record(1, b"first\n"), record(2, b"\xff\r"), record(3, b"last")];
    let mut writer = Writer::new(logs.path(), "n0", 1 << 20);
    records.iter().for_each(|own| writer.append(own).unwrap());
    let path = logs.path().join("n0/000000.log");
    let whole = fs::read(&path).unwrap();
    remuster_fuzz::bytes(2000, &[&whole], |damaged| {
        fs::write(&path, damaged).unwrap();
        let mut reader = Reader::new(logs.path());
        let read: Vec<Entry> = std::iter::from_fn(|| reader.read().ok()?).collect();
        let (intact, mut end) =
            (whole.iter().zip(damaged).take_while(|(a, b)| a == b).count(), MAGIC.len());
        for (index, own) in records.iter().enumerate() {
            end += HEADER_BYTES + own.bytes.len();
            assert!(end > intact || read.get(index) == Some(&Entry::Record(own.clone())));
        }
        // A client of the server gets the same bytes.
        for entry in &read {
            let bytes = |entry: &Entry| match entry {
                Entry::Record(record) | Entry::Partial(record) => record.bytes.clone(),
                Entry::Gap => Vec::new(),
            };
            let lines = Line::all(entry).into_iter();
            assert_eq!(
                lines.flat_map(|line| bytes(&line.into())).collect::<Vec<_>>(),
                bytes(entry)
            );
        }
    });
}
