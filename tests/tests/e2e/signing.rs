use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use jobspine::signing::{
    Envelope, EnvelopeError, Jwks,
    webhook::{self, Message, SignatureError},
};
use jobspine_tests::TestApp;
use serde_json::{Value, json};

async fn create_envelope(app: &TestApp) -> Envelope {
    let id = app.run_job("echo", json!("true")).await;
    serde_json::from_value(app.get(&format!("/v1/jobs/{id}")).await.json["envelope"].take()).unwrap()
}

async fn get_jwks(app: &TestApp) -> Jwks {
    serde_json::from_value(app.send_request("GET /.well-known/jwks.json", "", &[], "").await.expect_success()).unwrap()
}

#[tokio::test]
async fn tampered_envelope_fails_verification() {
    let app = TestApp::start("").await;
    let (envelope, keys) = (create_envelope(&app).await, get_jwks(&app).await);
    let replace_encoded = |part: &str, from: &str, to: &str| {
        BASE64.encode(String::from_utf8(BASE64.decode(part).unwrap()).unwrap().replace(from, to))
    };
    let tampered = Envelope { payload: replace_encoded(&envelope.payload, "true", "lies"), ..envelope.clone() };
    assert_eq!(tampered.verify(&keys).unwrap_err(), EnvelopeError::Signature);
    let unsigned = Envelope { protected: replace_encoded(&envelope.protected, "EdDSA", "none"), ..envelope };
    assert_eq!(unsigned.verify(&keys).unwrap_err(), EnvelopeError::Algorithm);
}

#[tokio::test]
async fn old_envelope_verifies_after_rotation_until_key_is_revoked() {
    let app = TestApp::start("").await;
    let (old_envelope, revoke_route) =
        (create_envelope(&app).await, format!("DELETE /signing-keys/{}", get_jwks(&app).await.keys[0].kid));
    assert_eq!(app.call_admin_api(&revoke_route, Value::Null).await.status, 409);
    app.call_admin_api("POST /signing-keys/rotate", Value::Null).await.expect_success();
    assert_eq!(
        app.call_admin_api(&revoke_route, Value::Null).await.status,
        409,
        "a worker may still have the old key cached"
    );
    app.advance_clock("31s");
    let new_envelope = create_envelope(&app).await;
    assert!(old_envelope.verify(&get_jwks(&app).await).is_ok());
    app.call_admin_api(&revoke_route, Value::Null).await.expect_success();
    assert_eq!(old_envelope.verify(&get_jwks(&app).await).unwrap_err(), EnvelopeError::UnknownKey);
    assert!(new_envelope.verify(&get_jwks(&app).await).is_ok());
}

#[test]
fn signatures_match_test_vectors() {
    for case in serde_json::from_str::<Vec<Value>>(include_str!("../../vectors/signatures.json")).unwrap() {
        let get_string = |name: &str| case[name].as_str().unwrap();
        let (timestamp, body, secret) =
            (case["timestamp"].as_i64().unwrap(), get_string("body").as_bytes(), get_string("secret"));
        assert_eq!(
            Message { event_id: get_string("eventId"), topic: get_string("topic"), timestamp, body }.signature(secret),
            get_string("header")
        );
        let headers = [("id", "eventId"), ("topic", "topic"), ("signature", "header")];
        let headers = headers
            .into_iter()
            .map(|(name, field)| {
                (format!("x-ultimate-webhook-{name}").parse().unwrap(), get_string(field).parse().unwrap())
            })
            .collect();
        assert_eq!(webhook::verify(secret, &headers, body, timestamp + 300), Ok(()));
        assert_eq!(webhook::verify(secret, &headers, body, timestamp - 301), Err(SignatureError::Stale));
        assert_eq!(webhook::verify(secret, &headers, b"other", timestamp), Err(SignatureError::Mismatch));
    }
}
