use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::chain::{Head, Message, Offer, Record, encode};
use super::packed::Packed;
use crate::cache::{ShapeId, Stored, Tag};
use crate::config::Dependency;
use crate::feed::{Ask, Batch, Plan, Scope, Want};
use crate::fuzz;
use crate::guard::Filter;

/// Whatever decodes encodes to the same value.
fn is_stable<T: Serialize + DeserializeOwned + Debug>(seeds: &[T]) {
    fuzz::bytes(&seeds.iter().map(encode).collect::<Vec<_>>(), "\x01|\x02", |bytes| {
        let Ok(value) = postcard::from_bytes::<T>(bytes) else { return false };
        assert_eq!(
            format!("{:?}", postcard::from_bytes::<T>(&encode(&value)).unwrap()),
            format!("{value:?}")
        );
        true
    });
}

#[test]
fn records_and_messages_decode_to_something_stable_or_to_nothing() {
    let batch = Batch { tags: vec![Tag(1), Tag(2)], plan: Some(Plan::default()), ..Batch::default() };
    let offer = Some(Offer { shape: ShapeId(1), build: 2, id: 3, parts: 4 });
    is_stable(&[Record { batch, offer, farewell: true }]);
    let want = Want { shape: "s.t.c = 1".parse::<Dependency>().unwrap().shape, guard: Some(9) };
    is_stable(&[
        Message::Wants(vec![want]),
        Message::Ask(Ask { id: 1, scope: Scope::Heartbeat, purge: vec![Tag(1)] }),
    ]);
    fuzz::bytes(&["12:345"], ":|+", |bytes| {
        let Some(head) = Head::parse(bytes) else { return false };
        assert_eq!(Head::parse(format!("{}:{}", head.term, head.count).as_bytes()), Some(head));
        true
    });
}

#[test]
fn a_damaged_entry_is_a_miss() {
    let packed = Packed {
        generation: Some(1),
        tokens: vec![(Tag(1), Some([2; 8]))],
        times: [3; 5],
        selector: Some(b"a: 1\n".into()),
        must_revalidate: false,
        response: Stored::new(http::StatusCode::OK, &crate::http::header_map("a: b"), b"body"),
    };
    fuzz::bytes(&[packed.encode()], "\x01", |bytes| {
        Packed::decode(bytes).inspect(|decoded| assert_eq!(*decoded, packed)).is_some()
    });
}

#[test]
fn a_damaged_filter_refuses_no_key() {
    // Poor odds keep it small.
    let mut filter = Filter::new(0, 2).unwrap();
    (0..200).for_each(|key| filter.insert(Tag(key)));
    fuzz::bytes(&[filter.encode()], "\x01", |bytes| {
        let Some(filter) = Filter::decode(bytes.to_vec()) else { return false };
        assert!((0..200).all(|key| !filter.lacks(Tag(key))));
        true
    });
}
