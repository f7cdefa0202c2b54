use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn hours(bytes: impl AsRef<[u8]>) -> Result<Vec<(u32, u64, Option<u64>)>, String> {
    let trace = parse("f", bytes.as_ref(), HOUR).map_err(|own| format!("{own}; {}", own.hint))?;
    let whole = |time: Duration| time.as_secs() / 3600;
    let faults = trace.faults.iter();
    Ok(faults.map(|fault| (fault.node, whole(fault.at), fault.repaired_at.map(whole))).collect())
}

#[test]
fn a_trace_reads_alike_however_it_was_saved() {
    let clean = "node,start,end\na,0,0.5\nb,1.5,\n";
    let utf16 = "\u{feff}node\tstart\tend\r\na\t0\t0.5\r\nb\t1.5\t\r\n".encode_utf16();
    let files: [Vec<u8>; 17] = [
        clean.into(),
        format!("{clean}Total,1.5,0.5\n").into(),
        "NodeName|TimeStart|TimeEnd\na|0|0,5\nb|1,500|Unknown".into(),
        "node,start,end\na,30-Mar-24,\"March 30, 2024 12:00 PM\"\nb,31 Mar 2024 12:00,".into(),
        format!("# faults\n{clean}").replace('\n', "\r").into(),
        utf16.flat_map(u16::to_le_bytes).collect(),
        "\u{feff}sep=;\r\nNode ID;Start Time;End Time;\r\na;0;0,5;\r\n;;;\r\nb;1,5;;".into(),
        "Faults in March\n\nwhy, Host ,end,start\n\"déjà,\nvu\",a,\"0,5\",0\n, b ,, 1.5".into(),
        "node,start,end\na,0s,12h\n# joined\n\u{feff}node,start,end\nb,1d12h\n".into(),
        "node,start,end\na,45381,45381.5\nb,45382.5,".into(),
        "node,start,end\na,1711756800,1711800000\nb,1711886400000,".into(),
        "node,start,end\na,2024-03-30,2024-03-30T14:00+02:00\nb,2024/03/31 12:00:00,".into(),
        "node,start,end\na,3/30/24 12:00 AM,3/30/2024 12:00:00 PM\nb,3/31/2024 12:00,".into(),
        "node,start,end\na,30/03/2024 0:00,30/03/2024 12:00\nb,31/03/2024 12:00,".into(),
        "node;start;end\na;01.03.2024 00:00;01.03.2024 12:00\nb;02.03.2024 12:00;".into(),
        "node_id,event_time,event_type\na,0.5,fault_end\na,0,fault_start\nb,1.5,Down".into(),
        r#"[{"node_id": "a", "event_time": 0, "event_type": "fault_start", "fault_type": {}},
            {"node_id": "a", "event_time": 0.5, "event_type": "fault_end"},
            {"node_id": 7, "event_time": 1.5, "event_type": "fault_start"}]"#
            .into(),
    ];
    for file in files {
        let expected = vec![(0, 0, Some(12)), (1, 36, None)];
        assert_eq!(hours(&file), Ok(expected), "{}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn ends_that_are_not_given_are_filled_in() {
    assert_eq!(hours("node,time\na,2h"), Ok(vec![(0, 2, Some(3))]));
    assert_eq!(hours("node,time,event\na,2h,up"), Ok(vec![(0, 0, Some(2))]));
}

#[test]
fn a_bad_trace_is_refused_at_its_place() {
    let cases = [
        ("", "f: it has no headings"),
        ("a,0,1", "f: it has no headings"),
        ("node,start,end\n", "f: it has no faults"),
        ("[]", "f: it has no faults"),
        ("PK\u{3}\u{4}", "save it as CSV"),
        ("node,start\r\n\r\n,1", "f:3: node: it is missing"),
        ("node,start\ra,1\rb,soon", "f:3: start: cannot read `soon`"),
        ("node,start\na,-1", "f:2: start: cannot read"),
        ("node,start\na,\"1,200\"", "thousands or decimals"),
        ("node,start\na,NaN", "f:2: start: cannot read"),
        ("node,start\na,2024-02-30", "f:2: start: cannot read"),
        ("node,start\na,3/4/2024", "whether the day is first"),
        ("node,start\na,1\nb,2024-03-30", "all the times as dates"),
        ("node,start,end\na,2,1", "f:2: end: the fault ends before"),
        ("node,start,end\na,1,5,2,5", "f:2: this row has more cells"),
        ("node,start,why\na,1,\"oops\nb,2,\n", "f:2: a quote in this row is never closed"),
        ("node,time,event\na,1,boom", "f:2: event: `boom` is no kind"),
        ("node,start\na,0\nb,86400", "more than 20 years"),
        ("[\n{\"node_id\": \"a\"}]", "f:2: start: it is missing"),
        ("[{},\n1]", "f:2: invalid type"),
        ("[{\n\n", "f:3: EOF"),
    ];
    for (text, expected) in cases {
        let error = hours(text).unwrap_err();
        assert!(error.contains(expected), "{text:?}: {error}");
    }
}
