$id: urn:jupyter-gpu-guard:action:v1
version: '1'
title: An action on a holder, or a notice from the idle policy
description: The fields are those of `JournalEntry` in the REST API.
type: object
required: [id, at, action, result, holder, label, actor, why, message]
properties:
  id: { type: string }
  at: { type: string }
  action: { type: string }
  result: { type: string }
  holder: { type: string }
  label: { type: string }
  kernel_id: { type: [string, 'null'] }
  paths: { type: array, items: { type: string } }
  actor: { type: string }
  why: { type: string }
  other_user: { type: boolean }
  freed_bytes: { type: [integer, 'null'] }
  message: { type: string }
