openapi: 3.1.0
info:
  title: jupyter-gpu-guard
  version: '1'
  license: { name: BSD-3-Clause, identifier: BSD-3-Clause }
  description: |
    Who holds the GPU, and how to get the memory back.

    This contract only grows: clients must tolerate new fields and new enum values. Sizes are
    bytes and `null` when unknown. Times are ISO 8601 in UTC. Every route is authenticated, and
    authorized on the resource `gpu_guard`. No `GET` counts as activity for idle culling.
servers:
  - url: /gpu-guard/api/v1
    description: Under the server's `base_url`
security:
  - token: []

paths:
  /state:
    get:
      operationId: getState
      summary: Every GPU and every holder, from a reading at most 1 s old
      parameters:
        - name: background
          in: query
          description: If present, accept older figures rather than wake a laptop's GPU
          schema: { type: string }
      responses:
        '200':
          description: The state, also when the driver is missing or broken
          content: { application/json: { schema: { $ref: 'schemas.yaml#/State' } } }
        '304': { description: Unchanged since the `ETag` in `If-None-Match` }
        '403': { $ref: '#/components/responses/Forbidden' }
  /history:
    get:
      operationId: getHistory
      summary: Memory and load of each GPU over the last 15 minutes
      responses:
        '200':
          description: Samples by GPU UUID, oldest first. Time without readings leaves a gap
          content: { application/json: { schema: { $ref: 'schemas.yaml#/History' } } }
        '403': { $ref: '#/components/responses/Forbidden' }
  /holders/{holder_id}:
    parameters: [{ $ref: '#/components/parameters/HolderId' }]
    get:
      operationId: getHolder
      summary: A holder's processes and, for a kernel, its memory by kind and its largest GPU variables
      responses:
        '200':
          description: The details
          content: { application/json: { schema: { $ref: 'schemas.yaml#/HolderDetails' } } }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
  /holders/{holder_id}/{action}:
    parameters:
      - $ref: '#/components/parameters/HolderId'
      - { name: action, in: path, required: true, schema: { $ref: 'schemas.yaml#/Action' } }
    post:
      operationId: act
      summary: Act on a holder, and answer when it is done
      requestBody:
        content: { application/json: { schema: { $ref: 'schemas.yaml#/ActionRequest' } } }
      responses:
        '200':
          description: Done, or for a dry run, what it would cost
          content:
            application/json:
              schema: { anyOf: [{ $ref: 'schemas.yaml#/Outcome' }, { $ref: 'schemas.yaml#/Cost' }] }
        '400': { $ref: '#/components/responses/BadRequest' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
        '409': { $ref: '#/components/responses/Refused' }
  /kernels/{kernel_id}:
    parameters: [{ $ref: '#/components/parameters/KernelId' }]
    get:
      operationId: getKernel
      summary: A kernel's start warning, latest diagnosis and GPU choice
      responses:
        '200': { $ref: '#/components/responses/Kernel' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
    patch:
      operationId: changeKernel
      summary: Change the choices of a kernel's notebook. They survive restarts and renames
      requestBody:
        content: { application/json: { schema: { $ref: 'schemas.yaml#/KernelChange' } } }
      responses:
        '200': { $ref: '#/components/responses/Kernel' }
        '400': { $ref: '#/components/responses/BadRequest' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
        '409': { $ref: '#/components/responses/Refused' }
  /kernels/{kernel_id}/run-parked:
    parameters: [{ $ref: '#/components/parameters/KernelId' }]
    post:
      operationId: runParked
      summary: Run the cell that waits, while the kernel's tensors stay parked in host RAM
      responses:
        '200': { $ref: '#/components/responses/Kernel' }
        '400': { $ref: '#/components/responses/BadRequest' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
        '409': { $ref: '#/components/responses/Refused' }
  /kernels/{kernel_id}/wait:
    parameters: [{ $ref: '#/components/parameters/KernelId' }]
    post:
      operationId: waitForRoom
      summary: Hold the kernel's next cell, from any client, until that much is reserved for it
      description: It answers at once. A second request changes the need, and keeps its place in the line.
      requestBody:
        required: true
        content: { application/json: { schema: { $ref: 'schemas.yaml#/WaitRequest' } } }
      responses:
        '200': { $ref: '#/components/responses/Kernel' }
        '400': { $ref: '#/components/responses/BadRequest' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
        '409': { $ref: '#/components/responses/Refused' }
    delete:
      operationId: stopWaiting
      summary: End the wait. The cell that is held, and those behind it, do not run
      responses:
        '200': { $ref: '#/components/responses/Kernel' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
  /kernels/{kernel_id}/output:
    parameters: [{ $ref: '#/components/parameters/KernelId' }]
    post:
      operationId: explainOutput
      summary: Explain what a cell that has just finished raised or printed
      requestBody:
        required: true
        content: { application/json: { schema: { $ref: 'schemas.yaml#/CellOutput' } } }
      responses:
        '200':
          description: The finding, or `null` when the output reports no GPU failure
          content:
            application/json:
              schema:
                type: object
                required: [diagnosis]
                properties: { diagnosis: { $ref: 'schemas.yaml#/OptionalFinding' } }
        '400': { $ref: '#/components/responses/BadRequest' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
  /doctor:
    get:
      operationId: getDoctor
      summary: Check the machine, or one kernel's environment, and change nothing
      parameters: [{ name: kernel_id, in: query, schema: { type: string } }]
      responses:
        '200':
          description: The checks
          content: { application/json: { schema: { $ref: 'schemas.yaml#/DoctorReport' } } }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
  /preferences:
    get:
      operationId: getPreferences
      summary: The user's choices for all notebooks, and the server's version
      responses:
        '200': { $ref: '#/components/responses/Preferences' }
        '403': { $ref: '#/components/responses/Forbidden' }
    patch:
      operationId: changePreferences
      summary: Change them, where the server's settings leave them to the user
      requestBody:
        content: { application/json: { schema: { $ref: 'schemas.yaml#/PreferencesChange' } } }
      responses:
        '200': { $ref: '#/components/responses/Preferences' }
        '400': { $ref: '#/components/responses/BadRequest' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '409': { $ref: '#/components/responses/Refused' }
  /journal:
    get:
      operationId: getJournal
      summary: The latest 200 actions and idle notices, oldest first
      responses:
        '200':
          description: The entries
          content:
            application/json:
              schema:
                type: object
                required: [entries]
                properties:
                  entries: { type: array, items: { $ref: 'schemas.yaml#/JournalEntry' } }
        '403': { $ref: '#/components/responses/Forbidden' }
  /requests:
    get:
      operationId: getRequests
      summary: Requests for memory between this user and others on a JupyterHub
      responses:
        '200':
          description: Both lists are empty without the Hub service
          content:
            application/json:
              schema:
                type: object
                required: [incoming, outgoing]
                properties:
                  incoming: { type: array, items: { $ref: 'schemas.yaml#/MemoryRequest' } }
                  outgoing: { type: array, items: { $ref: 'schemas.yaml#/MemoryRequest' } }
        '403': { $ref: '#/components/responses/Forbidden' }
  /requests/{request_id}:
    parameters: [{ name: request_id, in: path, required: true, schema: { type: string } }]
    post:
      operationId: answerRequest
      summary: Answer another user's request, acting on this user's idle kernels on that GPU
      requestBody:
        required: true
        content: { application/json: { schema: { $ref: 'schemas.yaml#/Answer' } } }
      responses:
        '200':
          description: Done
          content: { application/json: { schema: { $ref: 'schemas.yaml#/Outcome' } } }
        '400': { $ref: '#/components/responses/BadRequest' }
        '403': { $ref: '#/components/responses/Forbidden' }
        '404': { $ref: '#/components/responses/Gone' }
        '409': { $ref: '#/components/responses/Refused' }

components:
  securitySchemes:
    token: { type: apiKey, in: header, name: Authorization, description: '`token <Jupyter token>`' }
  parameters:
    HolderId: { name: holder_id, in: path, required: true, schema: { type: string } }
    KernelId: { name: kernel_id, in: path, required: true, schema: { type: string } }
  responses:
    Kernel:
      description: The kernel
      content: { application/json: { schema: { $ref: 'schemas.yaml#/Kernel' } } }
    Preferences:
      description: The preferences in force
      content: { application/json: { schema: { $ref: 'schemas.yaml#/Preferences' } } }
    BadRequest:
      description: The body or the action is not valid, or the body is over 1 MiB
      content: { application/json: { schema: { $ref: 'schemas.yaml#/Error' } } }
    Forbidden:
      description: Not authenticated, or not authorized
      content: { application/json: { schema: { $ref: 'schemas.yaml#/Error' } } }
    Gone:
      description: No such holder, kernel or request
    Refused:
      description: Refused, and nothing was changed unless the message says so
      content: { application/json: { schema: { $ref: 'schemas.yaml#/Error' } } }
