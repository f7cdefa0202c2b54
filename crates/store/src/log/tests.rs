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

/// Three tasks that overlap, of which the second is confirmed late and the third is taken back.
fn write_tasks(logs: &Path) -> PathBuf {
    let mut writer = Writer::for_tasks(logs, "n0");
    let (result, output) = (|rank| Source::Result { rank }, |rank| Source::Stdout { rank });
    let records: [(Source, &[u8]); 13] = [
        (result(0), BEGIN),
        (result(1), BEGIN),
        (output(0), b"zero, "),
        (output(1), b"one\n"),
        (output(0), b"and more\n"),
        (result(1), b"=4"),
        (result(0), b"=15"),
        (result(0), b"#\0\0\0\0"),
        (result(2), BEGIN),
        (output(2), b"half"),
        (result(2), b"=4"),
        (result(2), b"-it was signalled"),
        (result(0), b"#\x01\0\0\0"),
    ];
    for (source, bytes) in records {
        writer.append(&Record { source, ..record(1, bytes) }).unwrap();
    }
    logs.join("n0/000000.log")
}

/// The output of each task that counts as succeeded.
fn results(logs: &Path) -> io::Result<[Vec<u8>; 3]> {
    let numbers = crate::tasks::Numbers::read(&logs.join("no list"))?;
    let mut results = <[Vec<u8>; 3]>::default();
    Runs::new(logs).in_order(&numbers, true, |entry| {
        if let Entry::Record(Record { source: Source::Stdout { rank }, bytes, .. }) = entry {
            results[rank as usize].extend(bytes);
        }
        Ok(())
    })?;
    Ok(results)
}

#[test]
fn a_changed_byte_anywhere_costs_at_most_one_task_and_changes_no_result() {
    let logs = tempfile::tempdir().unwrap();
    let path = write_tasks(logs.path());
    let (whole, expected) = (fs::read(&path).unwrap(), results(logs.path()).unwrap());
    assert_eq!(expected, [&b"zero, and more\n"[..], b"one\n", b""]);
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x40;
        fs::write(&path, damaged).unwrap();
        let found = results(logs.path()).unwrap();
        let lost: Vec<_> = found.iter().zip(&expected).filter(|(a, b)| a != b).collect();
        assert!(lost.len() <= 1 && lost.iter().all(|(own, _)| own.is_empty()), "{at}: {found:?}");
    }
}

#[test]
fn fuzz_a_damaged_log_of_tasks_gives_no_wrong_output() {
    let logs = tempfile::tempdir().unwrap();
    let path = write_tasks(logs.path());
    let whole = fs::read(&path).unwrap();
    remuster_fuzz::bytes(2000, &[&whole], |damaged| {
        fs::write(&path, damaged).unwrap();
        let printed = [&b"zero, and more\n"[..], b"one\n", b"half"];
        for (found, printed) in results(logs.path()).unwrap_or_default().iter().zip(printed) {
            assert!(found.is_empty() || found == printed);
        }
    });
}

#[test]
fn a_copy_that_an_earlier_version_began_goes_on_in_a_new_segment() {
    let logs = tempfile::tempdir().unwrap();
    let mut earlier = b"remuster-log 2\n".to_vec();
    Record { source: Source::Stdout { rank: 0 }, ..record(1, b"") }.encode(b"a", &mut earlier);
    fs::create_dir(logs.path().join("n0")).unwrap();
    fs::write(logs.path().join("n0/000000.log"), earlier).unwrap();
    for (source, bytes) in [(Source::Stdout { rank: 0 }, b"b"), (Source::Result { rank: 0 }, b"=")]
    {
        let mut writer = Writer::for_tasks(logs.path(), "n0").resume();
        writer.append(&Record { source, ..record(2, bytes) }).unwrap();
    }
    assert_eq!(results(logs.path()).unwrap()[0], b"ab");
    assert_eq!(segments(&logs.path().join("n0")), [0, 1]);
}
